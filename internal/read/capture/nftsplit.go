package capture

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/judge/dataplane"
)

// The kernel's time to load a table grows with the square of its maps, of which each Service has one, and nft holds
// all of a table in memory at twenty times its size. So kube-proxy's table is loaded some chains at a time. A piece
// has empty stand-ins for the chains and sets that it refers to, and that are in another.

// usualPieceSize counts chains. It is about 300 Services.
const usualPieceSize = 2000

// piece is a table, or a part of one, that nft can load alone.
type piece struct {
	nftBlock
	// chains names those that a piece other than the first brings.
	chains []string
	// lines has the file's line for each of text's. It is nil for a whole table.
	lines []int
}

// lineOf returns the file's line for one of the piece's. Both count from 1.
func (p piece) lineOf(n int) int {
	if p.lines == nil {
		return p.line + n - 1
	}
	return p.lines[min(max(n, 1), len(p.lines))-1]
}

// declared is a part with its kind, such as "chain", and its name. Both are empty for a line of the table's own.
type declared struct {
	part
	kind, name, text string
}

func (b nftBlock) declared(m part) declared {
	d := declared{part: m, text: b.text[m.start:m.end]}
	head, _, _ := strings.Cut(d.text, "\n")
	if words := strings.Fields(head); len(words) >= 3 && words[2] == "{" {
		d.kind, d.name = words[0], words[1]
	}
	return d
}

// split returns the table in pieces. The first has all but the chains of single Services, and each other up to size of those.
func (b nftBlock) split(size int) []piece {
	whole := []piece{{nftBlock: b}}
	if !b.isProxyTable() || len(b.parts) <= size {
		return whole
	}
	id, _ := b.id()
	// own goes into every piece. named has the chains and sets by the word that refers to them.
	var own, first, perService []declared
	named := map[string]declared{}
	for _, m := range b.parts[:len(b.parts)-1] {
		d := b.declared(m)
		word := map[string]string{"chain": d.name, "set": "@" + d.name, "map": "@" + d.name}[d.kind]
		switch _, twice := named[word]; {
		case twice: // nft joins them, and "nft list" prints no such thing
			return whole
		case word == "" && strings.TrimSpace(d.text) == "":
			continue
		case word == "":
			own = append(own, d)
			continue
		case d.kind == "chain" && dataplane.RoleOf(id, d.name) == dataplane.PerService && d.name[0] != '"':
			perService = append(perService, d)
		default:
			first = append(first, d)
		}
		named[word] = d
	}
	hasChain := slices.ContainsFunc(first, func(d declared) bool { return d.kind == "chain" })
	endsAlone := strings.HasPrefix(strings.TrimSpace(b.declared(b.parts[len(b.parts)-1]).text), "}")
	if len(perService) <= size || !hasChain || !endsAlone {
		return whole
	}
	pieces := []piece{b.pieceOf(slices.Concat(own, first), named)}
	for chains := range slices.Chunk(perService, size) {
		p := b.pieceOf(slices.Concat(own, chains), named)
		for _, c := range chains {
			p.chains = append(p.chains, c.name)
		}
		pieces = append(pieces, p)
	}
	return pieces
}

// pieceOf returns a table of some parts, and of stand-ins for the others that they refer to.
func (b nftBlock) pieceOf(parts []declared, named map[string]declared) piece {
	needed := map[part]declared{}
	for _, d := range parts {
		for word := range strings.FieldsSeq(d.text) {
			if other, ok := named[strings.TrimSuffix(word, ",")]; ok {
				other.text = other.standIn()
				needed[other.part] = other
			}
		}
	}
	for _, d := range parts {
		needed[d.part] = d
	}
	p := piece{nftBlock: b, lines: []int{b.line}}
	var text strings.Builder
	fmt.Fprintf(&text, "table %s %s {\n", b.family, b.name)
	// A set must come ahead of the rules that use it, as it does in the file.
	for _, d := range slices.SortedFunc(maps.Values(needed), func(a, b declared) int { return cmp.Compare(a.line, b.line) }) {
		text.WriteString(d.text)
		for i := range strings.Count(d.text, "\n") {
			p.lines = append(p.lines, b.line+d.line+i)
		}
	}
	p.text, p.parts = text.String()+"}\n", nil
	return p
}

// standIn returns a chain without rules, or a set without elements, which nft lists last.
func (d declared) standIn() string {
	if d.kind == "chain" {
		return "chain " + d.name + " {\n}\n"
	}
	var kept strings.Builder
	for line := range strings.Lines(d.text) {
		if strings.HasPrefix(strings.TrimSpace(line), "elements = {") {
			return kept.String() + "}\n"
		}
		kept.WriteString(line)
	}
	return d.text
}
