#!/usr/bin/env bash
# Leaves PostgreSQL's services as they are, and passes any other on. See ../apt-install.
[[ $* == *postgresql* ]] || PATH=${PATH#*/stand-ins:} exec invoke-rc.d "$@"
