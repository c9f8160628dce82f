# shellcheck shell=bash
# Helpers for the scripts in this directory.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
CORES=$(getconf _NPROCESSORS_ONLN)
export ROOT CORES

# The scripts run make for themselves, and take no flags from one that ran them.
unset MAKEFLAGS MAKELEVEL MFLAGS

say() {
	printf '%s\n' "$*" >&2
}

die() {
	say "error: $1"
	shift
	(($# == 0)) || printf '%s\n' "$@" >&2
	exit 1
}

# Runs a command and shows its output only if it fails.
quietly() {
	local output
	output=$("$@" 2>&1) || die "$* failed:" "$output"
}

# Runs a command as the owner of throwaway clusters: a server refuses to be root.
as_server_user() {
	if ((EUID == 0)); then
		(cd / && exec setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups "$@")
	else
		"$@"
	fi
}

give_to_server_user() {
	((EUID != 0)) || chown -R nobody "$@"
}

# Prints the directory for downloaded and built servers. It is not under the
# home directory, where the server's user could not read it.
cache_dir() {
	local dir=${PG_TSC_CACHE:-/var/tmp/pg_tsc_instr-$EUID}
	(umask 022 && mkdir -p "$dir")
	[[ -O $dir && ! -L $dir ]] || die "$dir is not yours" "Set PG_TSC_CACHE to a directory that is."
	echo "$dir"
}

# Prints the pg_config to use: PG_CONFIG, or else the one on PATH.
find_pg_config() {
	command -v "${PG_CONFIG:-pg_config}" ||
		die "${PG_CONFIG:-pg_config} was not found" "Set PG_CONFIG to the pg_config of PostgreSQL 14 to 19."
}

# Prints the Python that has the distribution's modules.
find_python() {
	if [[ -n ${PYTHON:-} ]]; then
		echo "$PYTHON"
	elif [[ -f /etc/debian_version ]]; then
		echo /usr/bin/python3
	else
		echo python3
	fi
}

# Copies the project, without what has been built in it, into a new directory.
# It names the entries, because tar fails on a directory in which a package appears meanwhile.
copy_project() {
	mkdir -p "$1"
	sed -e 's|^/|./|' -e 's|/$||' "$ROOT/.gitignore" |
		(cd "$ROOT" && shopt -s dotglob && tar -c --exclude=.git --exclude-from=- ./*) | tar -C "$1" -x
}

extension_version() {
	sed -n "s/^default_version = '\(.*\)'/\1/p" "$ROOT/pg_tsc_instr.control"
}

server_major() {
	"$PG_CONFIG" --version | sed 's/^[^0-9]*\([0-9]*\).*/\1/'
}

# Prints what an image must have in common with the server that mounts it, as in 1.3.0-18-trixie.
image_tag() {
	local distribution
	# shellcheck source=/dev/null
	distribution=$(source /etc/os-release && echo "${VERSION_CODENAME:-$ID${VERSION_ID:-}}") ||
		die "/etc/os-release does not name this system" "Build the image on the Linux distribution that the server runs on."
	echo "$(extension_version)-$(server_major)-$distribution"
}
