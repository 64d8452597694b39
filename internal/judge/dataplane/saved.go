package dataplane

import (
	"regexp"
	"strings"
)

// ProxyTableComment is what kube-proxy writes on its nftables table.
const ProxyTableComment = "rules for kube-proxy"

// MentionsProxy reports whether the text of an iptables table, as iptables or nft prints
// it, has a chain that only kube-proxy makes. The kubelet makes some of the others too.
func MentionsProxy(text string) bool {
	return strings.Contains(text, "KUBE-SERVICES") || strings.Contains(text, "KUBE-PROXY-CANARY")
}

// MentionsIPVSMode reports whether iptables-save's text of a nat table was last written in IPVS
// mode. Each mode rewrites the dispatch chain, and leaves the other's remaining chains behind.
func MentionsIPVSMode(text string) bool {
	if !strings.Contains(text, ":KUBE-NODE-PORT ") {
		return false
	}
	return !regexp.MustCompile(`-A KUBE-SERVICES .*-j KUBE-(SVC-|SVL-|EXT-|FW-|NODEPORTS)`).MatchString(text)
}

// MentionsServiceChain reports whether nft's text of kube-proxy's table has a chain that leads to endpoints.
func MentionsServiceChain(text string) bool {
	return regexp.MustCompile(`chain (service-\S+/|lb-\d+-endpoints )`).MatchString(text)
}
