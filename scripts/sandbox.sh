# shellcheck shell=bash
# A private copy of a PostgreSQL installation, with this extension in it.
#
# A server finds its libraries and extensions relative to its own binary. So a
# copy of that binary among links to everything else makes an installation that
# can be written to, while the real one is left as it is. PG_IS_DISPOSABLE=1 says
# that the real one may be written to instead.

# Prints where one of pg_config's directories is in the sandbox.
sandbox_dir() {
	echo "$SANDBOX/root$("$PG_CONFIG" "--$1")"
}

# Links each entry of a directory into the sandbox, unless it is there or is ours.
mirror() {
	local entry entries=()
	mkdir -p "$2"
	for entry in "$1"/*; do
		[[ -e $2/${entry##*/} || ${entry##*/} == pg_tsc_instr* ]] || entries+=("$entry")
	done
	((${#entries[@]} == 0)) || ln -s "${entries[@]}" "$2"
}

mirror_installation() {
	local name bindir
	bindir=$("$PG_CONFIG" --bindir)
	mkdir -p "$(sandbox_dir bindir)"
	cp "$bindir"/{postgres,initdb,pg_ctl,pg_config} "$(sandbox_dir bindir)"
	ln -s "$bindir"/{psql,pgbench,pg_dump,pg_dumpall,pg_restore,pg_basebackup,pg_controldata,pg_resetwal,pg_rewind,pg_upgrade,vacuumdb} "$(sandbox_dir bindir)"
	mirror "$("$PG_CONFIG" --sharedir)/extension" "$(sandbox_dir sharedir)/extension"
	for name in sharedir pkglibdir; do
		mirror "$("$PG_CONFIG" "--$name")" "$(sandbox_dir $name)"
	done

	[[ $("$(sandbox_dir bindir)/pg_config" --pkglibdir) -ef $(sandbox_dir pkglibdir) ]] ||
		die "this build of PostgreSQL does not work from a copy" \
			"Set PG_CONFIG to another, or PG_IS_DISPOSABLE=1 if this one may be installed into."
}

# Runs make for this server. PGXS_CC replaces the compiler that built it.
pgxs_make() {
	make -s -j"$CORES" PG_CONFIG="$PG_CONFIG" ${PGXS_CC:+"CC=$PGXS_CC"} "$@"
}

remove_sandbox() {
	local data
	for data in "$SANDBOX"/clusters/*/postmaster.pid; do
		[[ ! -f $data ]] || "$ROOT/scripts/cluster" stop "$(basename "${data%/*}")" || true
	done
	rm -rf "$SANDBOX"
}

# Makes a sandbox that lasts until this shell exits.
# Clients then connect to the cluster "main", once it is started, and to nothing else.
create_empty_sandbox() {
	local name
	for name in $(compgen -e PG); do
		[[ $name =~ ^(PG_|PGXS_CC$|PGTAP_DIR$) ]] || unset "$name"
	done
	umask 022

	# Not TMPDIR: the server's user must reach it, and a socket's path must be short.
	SANDBOX=$(mktemp -d /tmp/pg_tsc_instr.XXXXXX)
	export SANDBOX PGHOST=$SANDBOX/clusters/main PGPORT=5432 PGUSER=postgres PGDATABASE=postgres
	trap remove_sandbox EXIT
	trap 'exit 143' TERM HUP
	((EUID != 0)) || chmod 755 "$SANDBOX"
	mkdir "$SANDBOX/clusters"
	give_to_server_user "$SANDBOX/clusters"

	if [[ -n ${PG_IS_DISPOSABLE:-} ]]; then
		ln -s / "$SANDBOX/root"
	else
		mirror_installation
	fi
	PATH=$(sandbox_dir bindir):$PATH
}

# Likewise, with the extension built and installed.
create_sandbox() {
	create_empty_sandbox
	say "Building for $("$PG_CONFIG" --version)."
	copy_project "$SANDBOX/build"
	pgxs_make -C "$SANDBOX/build" install DESTDIR="$SANDBOX/root"
}

# Adds the older server that OLDER_PG_CONFIG names, if any, to upgrade from and to compare with.
add_older_server() {
	[[ -n ${OLDER_PG_CONFIG:-} ]] || return 0
	local PG_CONFIG=$OLDER_PG_CONFIG
	mirror_installation
	say "Building for $("$PG_CONFIG" --version)."
	copy_project "$SANDBOX/older"
	pgxs_make -C "$SANDBOX/older" install DESTDIR="$SANDBOX/root"
	OLDER_BINDIR=$(sandbox_dir bindir)
	export OLDER_BINDIR
}

# Adds the libraries of test/modules.
install_test_modules() {
	pgxs_make -C "$SANDBOX/build/test/modules" install DESTDIR="$SANDBOX/root"
	SANDBOX_LIBDIR=$(sandbox_dir pkglibdir)
	export SANDBOX_LIBDIR
}
