#!/bin/sh
# Prints the krew manifest for the kubectl plugin's archives. `make dist` runs it.
# The format: https://krew.sigs.k8s.io/docs/developer-guide/plugin-manifest/
#
#   manifest.sh VERSION URL ARCHIVE...
set -eu
version=$1 url=${2%/}
shift 2

# krew wants a semantic version with a "v", which an untagged commit doesn't have.
case ${version#v} in
[0-9]*.[0-9]*.[0-9]*) version=v${version#v} ;;
*) version=v0.0.0-g$version ;;
esac

cat <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: proxyhealth
spec:
  version: $version
  shortDescription: Find nodes whose Service rules are wrong
  description: |
    Asks proxyhealth_exporter on each node whether kube-proxy's rules match the
    API, explains what is wrong, and traces a connection through the rules.
  caveats: The cluster must run proxyhealth_exporter.
  platforms:
END
for archive; do
	name=$(basename "$archive" .tar.gz)
	platform=${name##*.}
	program=kubectl-proxyhealth
	[ "${platform%-*}" != windows ] || program=$program.exe
	sum=$(sha256sum <"$archive")
	cat <<END
    - selector:
        matchLabels: {os: ${platform%-*}, arch: ${platform#*-}}
      uri: $url/$name.tar.gz
      sha256: "${sum%% *}"
      files:
        - {from: $name/*, to: .}
      bin: $program
END
done
