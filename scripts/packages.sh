# shellcheck shell=bash
# Installs what a command needs on Debian and Ubuntu, and names it elsewhere.

uses_apt() {
	[[ -f /etc/debian_version ]] && command -v apt-get >/dev/null
}

# Prints a package's version, or fails if it is not installed.
installed_version() {
	local state version
	read -r state version < <(dpkg-query -W -f '${db:Status-Status} ${Version}\n' "$1" 2>/dev/null) &&
		[[ $state == installed ]] && echo "$version"
}

# Prints the address of the machine's own mirror, and its release.
debian_mirror() {
	# shellcheck disable=SC2016 # the $(...) are apt's own placeholders
	apt-get indextargets --format '$(REPO_URI) $(CODENAME)' 'Label: Debian' | sort -u | grep . ||
		die "apt knows of no Debian mirror" "Run this on Debian, after apt-get update."
}

as_root() {
	if ((EUID == 0)); then
		"$@"
	else
		command -v sudo >/dev/null || die "this needs root, and sudo is missing" "As root, run: $*"
		sudo "$@"
	fi
}

update_package_lists() {
	[[ -z ${LISTS_ARE_FRESH:-} ]] || return 0
	say "Updating the package lists."
	as_root apt-get -qq update >&2 || say "Some package lists could not be updated; trying with what there is."
	export LISTS_ARE_FRESH=1
}

# Usage: require PACKAGE[:PROBE]...
# PROBE is a command that succeeds where the package's contents are present.
require() {
	local wanted package missing=()
	for wanted in "$@"; do
		package=${wanted%%:*}
		if uses_apt; then
			installed_version "${package%%=*}" >/dev/null || missing+=("$package")
		elif [[ $wanted == *:* ]] && ! eval "${wanted#*:}" &>/dev/null; then
			missing+=("$package")
		fi
	done
	((${#missing[@]} > 0)) || return 0
	uses_apt || die "missing: ${missing[*]}" "These are Debian's names. Install their equivalents and try again."

	say "Installing missing packages: ${missing[*]}"
	update_package_lists
	as_root "$ROOT/scripts/apt-install" "${missing[@]}" >&2
}

# Usage: unpack_package PACKAGE DIRECTORY
# Puts a package's files into a directory, and installs the libraries that they need.
# Installing the package itself would start its service, now and at every boot.
unpack_package() {
	local libraries
	update_package_lists
	mapfile -t libraries < <(LC_ALL=C apt-cache depends "$1" | awk '$1 ~ /^[|]?Depends:/ && $2 ~ /^lib/ { print $2 }')
	require "${libraries[@]}"
	(
		umask 022
		rm -rf "$2" && mkdir -p "$2" && cd "$2" &&
			quietly apt-get download "$1" &&
			dpkg-deb --extract ./*.deb .
	)
}

# Prints the newest supported server that is installed, or else that can be.
debian_server_major() {
	local major
	for major in 19 18 17 16 15 14; do
		if installed_version "postgresql-$major" >/dev/null; then
			echo "$major"
			return
		fi
	done
	say "No PostgreSQL server from 14 to 19 is installed, so one will be."
	update_package_lists
	for major in 19 18 17 16 15 14; do
		if [[ -n $(apt-cache madison "postgresql-$major") ]]; then
			echo "$major"
			return
		fi
	done
	die "apt offers no PostgreSQL from 14 to 19" "Install one by other means, and set PG_CONFIG."
}

# Usage: require_matching PACKAGE OTHER
# Installs both; the first in the version that the other already has, where apt
# still offers that, which spares the other an upgrade.
require_matching() {
	local package=$1 version
	if ! installed_version "$package" >/dev/null && version=$(installed_version "$2"); then
		update_package_lists
		[[ $(apt-cache madison "$package") != *" $version "* ]] || package+="=$version"
	fi
	require "$2" "$package"
}

require_debian_server() {
	require_matching "postgresql-server-dev-$1" "postgresql-$1"
	PG_CONFIG=/usr/lib/postgresql/$1/bin/pg_config
}

# Sets PG_CONFIG to a server that extensions can be built for. PG_IS_PREPARED=1 says that it is one.
require_server() {
	local found
	found=$(command -v "${PG_CONFIG:-pg_config}" || true)
	[[ -n $found || -z ${PG_CONFIG:-} ]] || die "$PG_CONFIG was not found" "Set PG_CONFIG to the path of a pg_config."
	[[ -z ${PG_IS_PREPARED:-} ]] || return 0
	require "gcc:command -v cc" "make:command -v make" libc6-dev

	if uses_apt && [[ $found =~ ^/usr/lib/postgresql/(1[4-9])/ ]]; then
		require_debian_server "${BASH_REMATCH[1]}"
	elif uses_apt && [[ -z $found || $found == /usr/bin/pg_config || $found == /bin/pg_config ]]; then
		found=$(debian_server_major)
		require_debian_server "$found"
	else
		PG_CONFIG=$found
		[[ -n $found && -x $("$found" --bindir)/initdb && -f $("$found" --pgxs) ]] ||
			die "missing: a PostgreSQL server from 14 to 19, with its development files" \
				"Install them, and set PG_CONFIG to their pg_config."
	fi
	export PG_CONFIG
}

require_python() {
	require "python3-psycopg2:$(find_python) -c 'import psycopg2'"
}

# Sets PGTAP_DIR. pgTAP is plain SQL, so any server's copy serves every other.
require_pgtap() {
	local control major
	for control in "$("$PG_CONFIG" --sharedir)"/extension/pgtap.control /usr/share/postgresql/*/extension/pgtap.control; do
		if [[ -f $control ]]; then
			export PGTAP_DIR=${control%/*}
			return
		fi
	done
	uses_apt || die "missing: pgTAP" "Install it into the server of $PG_CONFIG."
	[[ $PG_CONFIG =~ ^/usr/lib/postgresql/([0-9]+)/ ]] && major=${BASH_REMATCH[1]} || major=$(debian_server_major)
	require "postgresql-$major-pgtap"
	export PGTAP_DIR=/usr/share/postgresql/$major/extension
}
