#!/bin/sh
# Installs the Debian packages that the named jobs lack, saying so first. Elsewhere it names them.
set -eu

# PACKAGE:COMMAND means that any COMMAND on the PATH will do.
build="gcc:cc libc6-dev binutils:objcopy pkgconf:pkg-config libdeflate-dev libdw-dev libelf-dev libglib2.0-dev libiberty-dev
	libjansson-dev libncurses-dev libprotobuf-c-dev libzstd-dev libzydis-dev protobuf-c-compiler:protoc-c"
deb="dpkg-dev:dpkg-shlibdeps"
demo="sqlite3:sqlite3"
bench="clang-format-22:clang-format-22 gcc:x86_64-linux-gnu-gcc heaptrack:heaptrack libjemalloc-dev lua5.4:lua5.4 nodejs:node perl:perl python3
	redis-server:redis-server redis-tools:redis-cli rustc:rustc sqlite3:sqlite3 tmux:tmux valgrind:valgrind"
fuzz="clang-22:clang-22 libclang-rt-22-dev zstd:zstd"
lint="clang-22:clang-22 clang-format-22:clang-format-22 clang-tidy-22:clang-tidy-22 g++:c++ libcmocka-dev libgoogle-perftools-dev libjemalloc-dev
	libmimalloc-dev libunwind-dev mandoc:mandoc npm:npm"
test="$fuzz bsdutils:script chromium:chromium curl:curl dpkg-dev:dpkg-shlibdeps fish:fish gdb:gdb git:git golang-go:go libdevel-nytprof-perl
	 tmux:tmux zsh:zsh default-jdk-headless:javac g++:c++ libcmocka-dev libdebuginfod1 libgoogle-perftools-dev libjemalloc-dev
	libmimalloc-dev libunwind-dev lua5.4:lua5.4 musl-tools:musl-gcc nodejs:node python3 redis-server:redis-server
	redis-tools:redis-cli rustc:rustc sqlite3:sqlite3 valgrind:valgrind xz-utils:xz"

wanted=$build
for job in "$@"; do
	eval "wanted=\"\$wanted \$$job\""
done

has_package() {
	dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null | grep -qx installed
}

missing=
for item in $wanted; do
	package=${item%:*}
	case $item in *:*) command -v "${item#*:}" >/dev/null && continue ;; esac
	case "$missing " in *" $package "*) continue ;; esac
	has_package "$package" || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
	echo "This needs what Debian has in these packages; going on in case it is there:$missing" >&2
	exit 0
fi
as_root=
[ "$(id -u)" = 0 ] || as_root=sudo
echo "Installing with ${as_root:+sudo }apt-get:$missing" >&2
$as_root apt-get update -qq
# shellcheck disable=SC2086
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
