#!/bin/sh
# Unpacks the glibc of the Debian release $2 into $1/glibc-$2, from the mirror that apt uses, for building against.
set -eu
root=$1/glibc-$2
[ ! -d "$root" ] || exit 0
work=$(mktemp -d "$root.XXXXXX")
trap 'rm -rf "$work"' EXIT

# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -1)
fetch() {
	curl -fsS --max-time 120 "$mirror$1"
}

fetch "dists/$2/main/binary-amd64/Packages.xz" | xz -d >"$work/index"
for package in libc6 libc6-dev; do
	entry=$(sed -n "/^Package: $package\$/,/^\$/p" "$work/index")
	fetch "$(echo "$entry" | sed -n 's/^Filename: //p' | head -1)" >"$work/deb"
	echo "$entry" | grep -qx "SHA256: $(sha256sum <"$work/deb" | cut -c1-64)"
	dpkg-deb -x "$work/deb" "$work/root"
done

# Old releases have /lib and /lib64 apart from /usr, and absolute links into them.
for folder in lib lib64; do
	[ ! -d "$work/root/$folder" ] || cp -a "$work/root/$folder" "$work/root/usr"
	rm -rf "${work:?}/root/$folder"
	ln -s "usr/$folder" "$work/root/$folder"
done
find "$work/root" -lname '/*' | while read -r link; do
	ln -sfr "$work/root$(readlink "$link")" "$link"
done
mv "$work/root" "$root"
