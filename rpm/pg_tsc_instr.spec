# For the servers of the PostgreSQL Yum repository (PGDG), whose names, paths and macros this follows.
# To build for another version of PostgreSQL: rpmbuild --define 'pgmajorversion 17'

%global sname pg_tsc_instr
%{!?pgmajorversion:%global pgmajorversion 18}
%{!?pginstdir:%global pginstdir /usr/pgsql-%{pgmajorversion}}

# Only a test on a system without PGDG's server sets this.
%{!?pg_config:%global pg_config %{pginstdir}/bin/pg_config}

%if %{pgmajorversion} < 14 || %{pgmajorversion} > 19
%{error:%{sname} needs PostgreSQL 14 to 19. Set pgmajorversion to one of those}
%endif

Name:           %{sname}_%{pgmajorversion}
Version:        1.3.0
Release:        1%{?dist}
Summary:        Cheap EXPLAIN ANALYZE, profiles, and a history of PostgreSQL's time
License:        PostgreSQL
Source0:        %{sname}-%{version}.zip

BuildRequires:  gcc make unzip
BuildRequires:  postgresql%{pgmajorversion}-devel
Requires:       postgresql%{pgmajorversion}-server

# There is no llvmjit subpackage, because the Makefile builds no bitcode.

%description
Times plan nodes by the CPU's cycle counter or by sampling, so that EXPLAIN
ANALYZE distorts queries less and auto_explain can time plans in production.
Also profiles single statements, and keeps a history of the server's time by
statement, plan, node, line and wait.

Remove pg_tsc_instr from all preload settings before removing this package.

%prep
%setup -q -n %{sname}-%{version}

%build
# The library links only to the C library, and rpmbuild's checks may refuse a run path.
%make_build PG_CONFIG=%{pg_config} enable_rpath=no

%install
%make_install PG_CONFIG=%{pg_config} pkglibdir=%{pginstdir}/lib datadir=%{pginstdir}/share

%files
%license LICENSE
%doc README.md CHANGELOG.md docs
%{pginstdir}/lib/%{sname}.so
%{pginstdir}/share/extension/%{sname}.control
%{pginstdir}/share/extension/%{sname}--*.sql

%changelog
* Thu Dec 31 2026 The pg_tsc_instr maintainers - 1.3.0-1
- First RPM. CHANGELOG.md lists the changes in each version.
