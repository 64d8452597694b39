package capture

import (
	"regexp"
	"strings"
)

// The advice that refusals and notes share.
const (
	giveIPTables = `give the output of "iptables-save; ip6tables-save"`
	giveNFT      = `give the output of "nft list ruleset"`
	giveRules    = giveIPTables + `, or in nftables mode of "nft list ruleset"`
	giveObjects  = `give the output of "kubectl get nodes,services,endpointslices -A -o json"`
	giveSnapshot = `run "proxyhealth_exporter snapshot --file FILE" on the node, and give that file with --snapshot`
)

// form is something that people give in place of what is needed: a line that
// shows it, and what to tell them. $1 in the advice stands for the pattern's first group.
type form struct{ pattern, advice string }

// failures are what a shell or a tool prints in place of any output.
func failures() []form {
	return []form{
		{`(?i)permission denied|operation not permitted|you must be root`,
			"the command that wrote this file was refused; run it as root, on the node itself"},
		{`command not found|executable file not found|: not found$`,
			"the command that wrote this file was not found; install it, or " + giveSnapshot},
	}
}

// wrongRules lists what gets given to --rules. The first form that any line has counts.
func wrongRules() []form {
	return append([]form{
		{`^(IP Virtual Server version|Prot LocalAddress:Port|IPVS connection entries|-[Aa] -[tuf] |-> \S+:\w+\s+Masq)`,
			"this is IPVS's listing, from ipvsadm, which can't be judged without the node's ipsets and addresses; " +
				giveSnapshot},
		{`^(create KUBE-\S+ (hash|bitmap):|add KUBE-\S+ |Name: KUBE-)`,
			"this is the output of ipset, which is only part of IPVS mode's state; " + giveSnapshot},
		{`^-(P [A-Z]+ (ACCEPT|DROP)|N \S+)`,
			`this is the output of "iptables -S", which shows one table and not where it ends; ` + giveIPTables},
		{`^(Chain \S+ \((policy|\d+ references)|(num +)?(pkts +bytes +)?target +prot +opt|` +
			`(\d+\w? +){0,3}KUBE-\S+ +\w+ +-- )`,
			`this is the output of "iptables -L", which leaves out parts of each rule; ` + giveIPTables},
		{`^<iptables-rules`, "this is the output of iptables-xml; " + giveIPTables},
		{`^(\{\s*)?"nftables"\s*:`, `this is nft's JSON; ` + giveNFT + ", without -j"},
		{`^(nft )?(add|create|insert|replace|flush|delete|destroy) (table|chain|rule|set|map|element) `,
			`this is an nft script or a log of changes, not a listing of the rules; ` + giveNFT},
		{`^trace id [0-9a-f]+ `, `this is the output of "nft monitor trace"; ` + giveNFT},
		{`^table (ip6?|inet|arp|bridge|netdev) \S+( #.*)?$`,
			`this is the output of "nft list tables", which has only their names; ` + giveNFT},
		{`^# Warning: (ip6?tables)-legacy tables present`,
			`this dump has no table, but warns that legacy ones exist; give the output of "$1-legacy-save"`},
		{`^(- |\{\s*)?"?(apiVersion|kind)"?\s*:`,
			"not the output of iptables-save or nft, but of kubectl; give it with --objects"},
		{`^(ipv[46] +\d+ )?(tcp|udp) +\d+ \d+ .*src=`, "this is the output of conntrack; " + giveRules},
	}, failures()...)
}

// wrongObjects lists what gets given to --objects.
func wrongObjects() []form {
	return append([]form{
		{`^(NAMESPACE +)?NAME +[A-Z]`, "this is kubectl's table, which leaves out most of each object; " + giveObjects},
		{`^(Name|Namespace): +\S`, `this is the output of "kubectl describe"; ` + giveObjects},
		{`^(node|service|endpoints|endpointslice\.discovery\.k8s\.io)/\S+$`,
			"this has only the objects' names; " + giveObjects},
		{`^No resources found`, "kubectl found nothing; " + giveObjects},
		{`^(Error from server|error: |The connection to the server|Unable to connect to the server)`,
			"this is an error from kubectl; mend its cause, and " + giveObjects},
		{`^(\*(nat|filter|mangle|raw)$|table (ip6?|inet) \S+ \{)`,
			"these are rules, not API objects; give them with --rules"},
	}, failures()...)
}

// identify returns an error that says what a text is and what to give instead, or nil if it can't tell.
func identify(text string, forms func() []form) error {
	for _, f := range forms() {
		pattern, number := regexp.MustCompile(f.pattern), 0
		for line := range strings.Lines(text) {
			number++
			line = strings.TrimSpace(line[:min(len(line), 512)])
			if m := pattern.FindStringSubmatchIndex(line); m != nil {
				return &lineError{number, string(pattern.ExpandString(nil, f.advice, line, m))}
			}
		}
	}
	return nil
}
