package capture

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// notePartial records where the dumps show that they leave out some of kube-proxy's rules.
func (d *dumps) notePartial(iptables []iptablesDump, blocks []nftBlock) {
	blocks = slices.DeleteFunc(slices.Clone(blocks), func(b nftBlock) bool { return !b.isProxyTable() })
	// One empty set is a fault, but the chains of Services beside no element at all are not.
	if slices.ContainsFunc(blocks, func(b nftBlock) bool { return dataplane.MentionsServiceChain(b.text) }) &&
		!slices.ContainsFunc(blocks, func(b nftBlock) bool { return strings.Contains(b.text, "elements = ") }) {
		const terse = `every set is empty, as "nft -t" prints them; ` + giveNFT + ", without -t"
		d.note(terse)
		for _, b := range blocks {
			id, _ := b.id()
			d.saved.Partial[id.Family] = terse
		}
	}
	for _, f := range inet.Families() {
		own := slices.DeleteFunc(slices.Clone(iptables), func(dump iptablesDump) bool { return dump.Family != f })
		if len(own) > 0 && !d.has(dataplane.BackendNFTables.Tables(f)[0]) {
			d.saved.Partial[f] = d.missingFromIPTables(f, own)
		}
	}
}

// missingFromIPTables says what a family's dumps show that they lack, and notes what they only might.
func (d *dumps) missingFromIPTables(f inet.Family, own []iptablesDump) string {
	program := iptablesProgram(f)
	var proxied, ipvs, warned, hasLegacy, hasFilter bool
	for _, dump := range own {
		proxied = proxied || dump.proxied()
		warned = warned || strings.Contains(dump.file.Text, "# Warning: "+program+"-legacy tables present")
		for i, t := range dump.Tables {
			ipvs = ipvs || t.ID.Name == dataplane.NATTable && dataplane.MentionsIPVSMode(dump.Texts[i])
			hasLegacy = hasLegacy || dump.VariantKnown && t.ID.Engine == ruleset.XTables
			hasFilter = hasFilter || t.ID.Name == dataplane.FilterTable
		}
	}
	giveLegacy := fmt.Sprintf(`give the output of "%s-legacy-save"`, program)
	switch {
	case ipvs:
		return "kube-proxy is in IPVS mode, whose Services are not in this file; " + giveSnapshot
	case warned && !hasLegacy && !proxied:
		return "the dump has no rules of kube-proxy's, and warns that legacy tables exist; " + giveLegacy
	case warned && !hasLegacy:
		d.note("the %v dump warns that legacy tables exist, and those were not judged; also %s", f, giveLegacy)
	case !proxied:
		d.note(`the %v dump has no chain of kube-proxy's; if that runs in nftables mode or uses the other iptables, `+
			`%s or of "%[3]s-legacy-save; %[3]s-nft-save"`, f, giveNFT, program)
	}
	if proxied && !hasFilter {
		d.note("the %v dump has no filter table, so no firewall was judged; %s, without -t", f, giveIPTables)
	}
	return ""
}

// findCut returns the number of a line inside a table that stands for others, as "..." does, or else 0.
// One that was made a comment would otherwise be passed over, and the rules that it hides would count as lost.
func findCut(text string) (number int) {
	var (
		opens = regexp.MustCompile(`^(\s*)(table \S+ \S+ \{|\*(nat|filter|mangle|raw|security)\s*$)`)
		mark  = regexp.MustCompile(`(?i)(^|[\s,{#(<\[])(\.\.\.|…)|(\.\.\.|…)$|^(# *)?[<\[(].*\b(snip|cut|omitted|truncated)`)
		// closes is the line that ends the table in hand, and empty outside one.
		closes string
	)
	for line := range strings.Lines(text) {
		number++
		trimmed := strings.TrimSpace(line)
		mayBeMark := strings.Contains(trimmed, "...") || strings.Contains(trimmed, "…") ||
			trimmed != "" && strings.IndexByte("#<[(", trimmed[0]) >= 0
		switch {
		case closes == "":
			if m := opens.FindStringSubmatch(line); m != nil && m[3] == "" {
				closes = m[1] + "}"
			} else if m != nil {
				closes = m[1] + "COMMIT"
			}
		case strings.HasPrefix(line, closes):
			closes = ""
		case mayBeMark && !strings.Contains(trimmed, `"`) && mark.MatchString(trimmed):
			return number
		}
	}
	return 0
}
