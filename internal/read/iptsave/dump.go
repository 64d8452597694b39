package iptsave

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

var (
	errUnprintable  = errors.New("iptables-save left out a table that it could not print; take a snapshot instead")
	errOutsideTable = errors.New("rules outside any table: the start of the dump is missing, or it was filtered")

	tableContent = regexp.MustCompile(`^((\[\d+:\d+\] )?-A |:\S+ (-|ACCEPT|DROP) \[|COMMIT$)`)
	// Between 1.8.3 and 1.8.7 both variants print the same header.
	silentVersion = regexp.MustCompile(` v1\.8\.[3-7]\b`)
)

// Dump is the output of one run of iptables-save or ip6tables-save.
type Dump struct {
	Family inet.Family
	// VariantKnown is set when the dump says whether it is legacy's or iptables-nft's.
	// Otherwise its tables are given as legacy's.
	VariantKnown bool
	Tables       []*ruleset.Table
	// Texts holds, for each of Tables, the lines between its name and its COMMIT.
	Texts []string
	// Line is where the dump's last table starts.
	Line int
}

// section is one table of a dump, with what the text says of its origin.
type section struct {
	Listing
	name, text string
	// line has the table's name, and text starts at the offset start.
	line, start int
	origin
}

type origin struct {
	family      inet.Family
	familyKnown bool
	engine      ruleset.Engine
	engineKnown bool
}

// ParseDumps reads any number of dumps. Text between tables, such as a prompt
// or a warning, is passed over; text that has no table gives no dumps.
func ParseDumps(text string) ([]Dump, error) {
	sections, err := split(text)
	if err != nil {
		return nil, err
	}
	var dumps []Dump
	for len(sections) > 0 {
		n, from := 1, sections[0].origin
		for ; n < len(sections) && from.admits(sections[:n], sections[n]); n++ {
			from.learn(sections[n].origin)
		}
		if !from.familyKnown && len(dumps) > 0 {
			from.family = dumps[len(dumps)-1].Family.Other()
		}
		dump, err := assemble(sections[:n], from)
		if err != nil {
			return nil, err
		}
		dumps, sections = append(dumps, dump), sections[n:]
	}
	return dumps, nil
}

// learn fills in what o doesn't know from another table of the same dump.
func (o *origin) learn(other origin) {
	if !o.familyKnown {
		o.family, o.familyKnown = other.family, other.familyKnown
	}
	if !o.engineKnown {
		o.engine, o.engineKnown = other.engine, other.engineKnown
	}
}

// admits reports whether next belongs to the same dump as the sections before it.
func (o origin) admits(before []*section, next *section) bool {
	return (!o.engineKnown || !next.engineKnown || o.engine == next.engine) &&
		(!o.familyKnown || !next.familyKnown || o.family == next.family) &&
		!slices.ContainsFunc(before, func(s *section) bool { return s.name == next.name })
}

func assemble(sections []*section, from origin) (Dump, error) {
	dump := Dump{Family: from.family, VariantKnown: from.engineKnown, Line: sections[len(sections)-1].line}
	for _, s := range sections {
		table, err := s.Table(ruleset.TableID{Engine: from.engine, Family: from.family, Name: s.name}, nil)
		if err != nil {
			return Dump{}, err
		}
		dump.Tables, dump.Texts = append(dump.Tables, table), append(dump.Texts, s.text)
	}
	return dump, nil
}

func split(text string) ([]*section, error) {
	var (
		sections []*section
		current  *section
		// The line in hand has this number, and lies between these offsets.
		number, start, end int
		// announced is the line of a header whose table has not begun.
		announced int
		next      = origin{engine: ruleset.XTables}
	)
	for line := range strings.Lines(text) {
		number, start, end = number+1, end, end+len(line)
		line = strings.TrimRight(line, "\r\n")
		trimmed := strings.TrimSpace(line)
		switch {
		case current != nil && trimmed == "COMMIT" && current.partial.text == "":
			current.text = text[current.start:start]
			sections, current = append(sections, current), nil
		case current != nil && current.partial.text == "" && (isTableStart(trimmed) || isHeader(trimmed)):
			return nil, current.truncated(number)
		case current != nil:
			if err := current.add(line, number); err != nil {
				if strings.HasSuffix(strings.TrimSpace(text), trimmed) {
					return nil, current.truncated(number)
				}
				return nil, err
			}
			current.sniff(trimmed)
		case isTableStart(trimmed):
			current = &section{name: trimmed[1:], line: number, start: end, origin: next}
			announced, next = 0, origin{engine: ruleset.XTables}
		case isHeader(trimmed):
			announced, next = number, readHeader(trimmed)
		case strings.HasPrefix(trimmed, "# Table `") && strings.Contains(trimmed, "incompatible") &&
			(strings.Contains(trimmed, "`nat'") || strings.Contains(trimmed, "`filter'")):
			return nil, &LineError{number, errUnprintable}
		case tableContent.MatchString(trimmed):
			return nil, &LineError{number, errOutsideTable}
		}
	}
	switch {
	case current != nil:
		return nil, current.truncated(number)
	case announced > 0:
		return nil, &LineError{announced, errors.New("no table follows this header: the dump is truncated")}
	}
	return sections, nil
}

func (s *section) truncated(line int) error {
	err := fmt.Errorf("table %q, begun at line %d, has no COMMIT: the dump is truncated", s.name, s.line)
	return &LineError{line, err}
}

func isTableStart(line string) bool {
	return slices.Contains([]string{"*nat", "*filter", "*mangle", "*raw", "*security"}, line)
}

func isHeader(line string) bool { return strings.HasPrefix(line, "# Generated by ") }

func readHeader(line string) origin {
	o := origin{engine: ruleset.XTables}
	if strings.Contains(line, "(nf_tables)") || strings.Contains(line, "-nft-") ||
		strings.Contains(line, "xtables-save") {
		o.engine = ruleset.NFTables
	}
	o.engineKnown = o.engine == ruleset.NFTables || strings.Contains(line, "-legacy-") ||
		strings.Contains(line, " v1.") && !silentVersion.MatchString(line)
	switch {
	case strings.Contains(line, "ip6tables"):
		o.family, o.familyKnown = inet.IPv6, true
	case strings.Contains(line, "iptables"):
		o.family, o.familyKnown = inet.IPv4, true
	}
	return o
}

// sniff learns the family from an address, for a dump without its headers.
func (s *section) sniff(line string) {
	for _, flag := range [...]string{" -d ", " -s "} {
		if _, rest, ok := strings.Cut(line, flag); ok && !s.familyKnown {
			word, _ := cutWord(rest)
			if p, err := netip.ParsePrefix(word); err == nil {
				s.family, s.familyKnown = inet.FamilyOf(p.Addr()), true
			}
		}
	}
}
