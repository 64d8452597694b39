#!/bin/bash
# A node-problem-detector custom plugin. Its exit status becomes a Node condition:
#
#   0  False    every family is healthy or unused, and none is blocked
#   1  True     a family is stale or blocked
#   2  Unknown  the exporter cannot tell, or does not answer
#
# node-problem-detector gives False and Unknown the same reason, so the one in
# proxyhealth.json says only where the condition comes from.
#
# Automation may drain a node on True, so only the exporter's own word gives 1.
# There is no `set -e` or `set -u`, which would exit with 1 too.
#
# PROXYHEALTH_ADDRESS      the exporter's host, by default 127.0.0.1
# PROXYHEALTH_PORT         its port, by default 19249
# PROXYHEALTH_CURL_CONFIG  for an exporter with TLS: a file for `curl --config`
#                          with the CA and the credentials

host=${PROXYHEALTH_ADDRESS:-127.0.0.1}
port=${PROXYHEALTH_PORT:-19249}
path='/healthz?fail_on=stale,blocked'
seconds=5
authority=$host:$port
[[ $host == *:* ]] && authority=[$host]:$port

unknown() {
	echo "$1"
	exit 2
}

# node-problem-detector's image has bash and no curl.
get() {
	exec 3<>"/dev/tcp/$1/$2" && printf 'GET %s HTTP/1.0\r\n\r\n' "$3" >&3 && cat <&3
}
export -f get

if [[ $PROXYHEALTH_CURL_CONFIG ]]; then
	answer=$(curl --config "$PROXYHEALTH_CURL_CONFIG" --silent --show-error --include --globoff --noproxy '*' \
		--max-time $seconds "https://$authority$path")
else
	answer=$(timeout $seconds bash -c 'get "$@"' get "$host" "$port" "$path")
fi || unknown "proxyhealth_exporter does not answer at $authority"

read -r _ code _ <<<"$answer"
[[ $code == 200 || $code == 503 ]] || unknown "proxyhealth_exporter answers HTTP ${code//[^0-9]/} at $authority"

# Quotes inside JSON strings are escaped, so a message cannot match these patterns.
answer=${answer//[[:space:]]/}
[[ $answer == *'"families":{"IPv4":{'*'"IPv6":{'* ]] || unknown "$authority is not proxyhealth_exporter"
faults='' unsure=''
for family in IPv4 IPv6; do
	text=${answer#*\"$family\":\{}
	text=${text%%\"IPv[46]\":\{*}
	if [[ $text == *'"state":"stale"'* ]]; then
		[[ $text =~ \"reasons\":\[([a-z_\",]*) ]]
		faults+="; $family is stale (${BASH_REMATCH[1]//\"/})"
	elif [[ ! $text =~ \"state\":\"(healthy|unused)\" ]]; then
		unsure+=" and $family"
	fi
	[[ $text =~ \"blocked\":\[([a-z_\",]+) ]] && faults+="; $family is blocked (${BASH_REMATCH[1]//\"/})"
done

# An exporter that predates fail_on answers 503 for unknown too, so the code alone is not enough.
if [[ $code == 503 && $faults ]]; then
	echo "${faults#; }"
	exit 1
fi
[[ $code == 200 && ! $unsure ]] || unknown "proxyhealth_exporter cannot tell about${unsure# and}"
echo "Service rules match the API, and nothing blocks them"
