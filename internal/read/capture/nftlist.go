package capture

import (
	"regexp"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// nftBlock is one table in the output of "nft list".
type nftBlock struct {
	file         file
	line         int
	family, name string
	text         string
	// parts divides the lines after the table's first. The last one closes the table.
	parts []part
}

// part is a chain, a set, another object, or a line about the table itself.
type part struct {
	// line counts from the table's first, which is 0. The text is at these offsets in the table's.
	line, start, end int
}

func (b nftBlock) id() (id ruleset.TableID, carriesIP bool) {
	id = ruleset.TableID{Engine: ruleset.NFTables, Name: b.name}
	switch b.family {
	case "ip6":
		id.Family = inet.IPv6
	case "inet":
		id.Dual = true
	case "netdev":
		id.Dual, id.Layer = true, ruleset.LayerNetDev
	case "bridge":
		id.Dual, id.Layer = true, ruleset.LayerBridge
	}
	return id, b.family != "arp"
}

func (b nftBlock) isProxyTable() bool {
	id, carriesIP := b.id()
	return carriesIP && dataplane.BackendOf(id) == dataplane.BackendNFTables
}

func (b nftBlock) has(pattern string) bool { return regexp.MustCompile(pattern).MatchString(b.text) }

// isExcerpt reports whether nft was asked for only chains, or only sets. It then omits the table's comment too.
func (b nftBlock) isExcerpt() bool {
	hasBoth := b.has(`\schain `) && b.has(`\s(set|map) \S+ \{`)
	return !hasBoth && !strings.Contains(b.text, dataplane.ProxyTableComment)
}

func (b nftBlock) errorf(format string, args ...any) error {
	return b.file.errorf(b.line, format, args...)
}

// findNFT cuts the tables out of a file, and leaves whatever surrounds them.
func findNFT(f file) ([]nftBlock, error) {
	var (
		start   = regexp.MustCompile(`^table (ip|ip6|inet|arp|bridge|netdev) (\S+) \{`)
		opening = regexp.MustCompile(`^(chain|set|map) \S+ \{( #.*)?$`)
		ignored = regexp.MustCompile(`"[^"]*"|#.*`)
		command = regexp.MustCompile(`(^|[\s;{}])(include|define|redefine)\s`)

		blocks        []nftBlock
		body          strings.Builder
		depth, number int
	)
	for line := range strings.Lines(f.Text) {
		number++
		trimmed := strings.TrimSpace(line)
		if strings.HasPrefix(trimmed, "table ") {
			if m := start.FindStringSubmatch(trimmed); m != nil && depth > 0 {
				break
			} else if m != nil {
				blocks = append(blocks, nftBlock{file: f, line: number, family: m[1], name: m[2]})
				body.Reset()
				depth = -1
			}
		}
		switch {
		case depth == 0 && strings.HasPrefix(trimmed, `{"nftables"`):
			return nil, f.errorf(number, "this is nft's JSON; %s, without -j", giveNFT)
		case depth == 0 && strings.Contains(trimmed, "{") && opening.MatchString(trimmed):
			return nil, f.errorf(number, "a chain or set outside any table: the start of the dump is missing; %s",
				giveNFT)
		case depth == 0:
			continue
		}
		code := trimmed
		if strings.ContainsAny(code, `"#`) {
			code = ignored.ReplaceAllString(code, `""`)
		}
		// nft would read other files for it, and "nft list" never prints one.
		if (strings.Contains(code, "include") || strings.Contains(code, "define")) && command.MatchString(code) {
			return nil, f.errorf(number, "this is an nft script, not a listing of the rules; %s", giveNFT)
		}
		// An owned table would vanish when nft exits.
		if strings.HasPrefix(code, "flags owner") {
			line = "\n"
		}
		b := &blocks[len(blocks)-1]
		if depth == 1 {
			b.parts = append(b.parts, part{line: number - b.line, start: body.Len()})
		}
		body.WriteString(line)
		if depth > 0 && len(b.parts) > 0 {
			b.parts[len(b.parts)-1].end = body.Len()
		}
		if depth = max(max(depth, 0)+strings.Count(code, "{")-strings.Count(code, "}"), 0); depth == 0 {
			b.text = body.String() + "\n"
		}
	}
	if depth > 0 {
		open := blocks[len(blocks)-1]
		return nil, f.errorf(number, "table %.60q, begun at line %d, is not closed: the dump is truncated; %s",
			open.name, open.line, giveNFT)
	}
	return blocks, nil
}

// chooseNFT returns the tables to load. It refuses listings that can't stand for the node.
func (d *dumps) chooseNFT(blocks []nftBlock) ([]nftBlock, error) {
	proxied := len(d.tables) > 0 || slices.ContainsFunc(blocks, nftBlock.isProxyTable)
	var load []nftBlock
	for _, b := range blocks {
		id, carriesIP := b.id()
		switch ours := b.isProxyTable(); {
		case !carriesIP, d.has(id):
		case slices.ContainsFunc(load, func(o nftBlock) bool { return o.family == b.family && o.name == b.name }):
			return nil, b.errorf("table %s %.60q is given twice; check one node at a time", b.family, b.name)
		case ours && b.isExcerpt():
			return nil, b.errorf(`this is only part of kube-proxy's table, as "nft list chain" or "nft list set" prints; %s`,
				giveNFT)
		case ours:
			load = append(load, b)
		case id.Layer == ruleset.LayerNetDev && b.has(`\shook `):
			d.note("table netdev %.60q was not judged, since it needs the node's interfaces; %s", b.name, giveSnapshot)
		case dataplane.MentionsProxy(b.text) && !proxied:
			return nil, b.errorf("these are iptables-nft rules, which nft can't show whole; %s", giveIPTables)
		// nft prints iptables' extensions in a form that it can't load, or as comments.
		case dataplane.MentionsProxy(b.text) || b.has(`# (xt_|match |target )|\sxt (match|target) `):
			if id.Dual || !d.hasNAT(id.Family) {
				d.note("table %s %.60q was not judged, since nft can't show iptables' rules whole; also %s",
					b.family, b.name, giveIPTables)
			}
		case b.has(`\shook `):
			// The node's interfaces don't exist here, and only a match by name can do without them.
			b.text, b.parts = regexp.MustCompile(`\b([io]if) ((!= )?(\{ )?")`).ReplaceAllString(b.text, "${1}name $2"), nil
			load = append(load, b)
		}
	}
	if !proxied && len(blocks) > 0 {
		return nil, blocks[0].errorf("there is no kube-proxy table in this dump; %s", giveRules)
	}
	return load, nil
}
