#!/bin/sh
# Unpacks into the folder $1 the programs that tests run but that should not be installed: a server's package would
# start it. What cannot be had is left out, and its tests skip with a message.
set -eu
mkdir -p "$1"
cd "$1"

unpack() {
	[ -e "$2" ] && return
	if found=$(command -v "${2##*/}"); then
		mkdir -p "${2%/*}" && ln -sf "$found" "$2"
	elif apt-get download -qq "$1" 2>download.log; then
		dpkg-deb -x "$1"_*.deb . && rm "$1"_*.deb
	else
		echo "cannot fetch $1: $(tail -1 download.log)" >&2
	fi
}

unpack nginx usr/sbin/nginx
unpack prometheus usr/bin/promtool

if [ ! -e jemalloc-5.2.1/lib/libjemalloc.so.2 ] && command -v micromamba >/dev/null; then
	micromamba create -q -y -p "$PWD/jemalloc-5.2.1" -c conda-forge jemalloc=5.2.1 || echo "cannot fetch jemalloc 5.2.1" >&2
fi
