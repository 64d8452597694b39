#!/bin/sh
# Usage: legacy-root.sh ARCH DIR
#
# Fills DIR with iptables-legacy for ARCH and the libraries that it loads.
# Packages are unpacked and never run, so ARCH need not be this machine's.
set -eu
arch=$1 out=$2

# Every match and target is kept: iptables cannot list a table that holds a
# rule whose extension it lacks, whoever wrote that rule. The last three
# packages are for one of them, connlabel.
packages="iptables libxtables12 libip4tc2 libip6tc2 libc6 libnetfilter-conntrack3 libnfnetlink0 libmnl0"

cd "$(mktemp -d)"
apt-get -qq -o APT::Architectures="$arch" -o APT::Architecture="$arch" --error-on=any update
mkdir -p "$out/var/lib/dpkg/status.d"
for package in $packages; do
	apt-get -qq -o APT::Architectures="$arch" -o APT::Architecture="$arch" -o APT::Sandbox::User=root download "$package:$arch"
	dpkg-deb --extract "$package"_*.deb all
	# Vulnerability scanners look here in an image that has no dpkg.
	dpkg-deb --field "$package"_*.deb >"$out/var/lib/dpkg/status.d/$package"
done

cd all
find . ! -type d \( \
	-name xtables-legacy-multi -o -name iptables-legacy -o -name ip6tables-legacy -o \
	-name 'libxt_*.so' -o -name 'libipt_*.so' -o -name 'libip6t_*.so' -o \
	-name 'libxtables.so.*' -o -name 'libip[46]tc.so.*' -o \
	-name 'libnetfilter_conntrack.so.*' -o -name 'libnfnetlink.so.*' -o -name 'libmnl.so.*' -o \
	-name 'ld-linux-*.so.*' -o -name 'libc.so.*' -o -name 'libm.so.*' -o \
	-name copyright \) -exec cp -a --parents -t "$out" {} +
mkdir -m 1777 "$out/tmp"
mkdir -p "$out/etc"
grep -E '^(PRETTY_NAME|NAME|ID|VERSION_ID)=' /usr/lib/os-release >"$out/etc/os-release"
