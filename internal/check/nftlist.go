package check

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"proxyhealth_exporter/internal/kernel/nft"
	"proxyhealth_exporter/internal/ruleset"
)

// nftBlock is one table in the output of "nft list".
type nftBlock struct {
	file         file
	line         int
	family, name string
	text         string
}

// findNFT cuts the tables out of a file, and leaves whatever surrounds them.
func findNFT(f file) ([]nftBlock, error) {
	var (
		start   = regexp.MustCompile(`^table (ip|ip6|inet|arp|bridge|netdev) (\S+) \{`)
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
			return nil, f.errorAt(number, errors.New(`this is nft's JSON; give the output of "nft list ruleset" without -j`))
		case depth == 0 && strings.HasPrefix(trimmed, "chain ") && strings.HasSuffix(trimmed, "{"):
			return nil, f.errorAt(number, errors.New("a chain outside any table: the start of the dump is missing"))
		case depth == 0:
			continue
		}
		code := trimmed
		if strings.ContainsAny(code, `"#`) {
			code = ignored.ReplaceAllString(code, `""`)
		}
		// nft would read other files for it, and "nft list" never prints one.
		if (strings.Contains(code, "include") || strings.Contains(code, "define")) && command.MatchString(code) {
			return nil, f.errorAt(number, errors.New(`this is an nft script, not the output of "nft list"`))
		}
		// An owned table would vanish when nft exits.
		if strings.HasPrefix(code, "flags owner") {
			line = "\n"
		}
		body.WriteString(line)
		if depth = max(max(depth, 0)+strings.Count(code, "{")-strings.Count(code, "}"), 0); depth == 0 {
			blocks[len(blocks)-1].text = body.String() + "\n"
		}
	}
	if depth > 0 {
		open := blocks[len(blocks)-1]
		return nil, f.errorAt(number, fmt.Errorf("table %s, begun at line %d, is not closed: the dump is truncated", open.name, open.line))
	}
	return blocks, nil
}

// addNFT has the kernel parse the tables that matter, in a throwaway network
// namespace, and reads them back as it would a node's.
func (d *dumps) addNFT(ctx context.Context, blocks []nftBlock) error {
	redirects := regexp.MustCompile(`type nat hook (prerouting|output)`)
	proxied := len(d.tables) > 0 || slices.ContainsFunc(blocks, func(b nftBlock) bool { return b.name == ruleset.ProxyTable })
	var load []nftBlock
	for _, b := range blocks {
		switch ours := b.name == ruleset.ProxyTable; {
		case slices.ContainsFunc(load, func(o nftBlock) bool { return o.family == b.family && o.name == b.name }):
			return b.file.errorAt(b.line, fmt.Errorf("table %s %s is given twice; check one node at a time", b.family, b.name))
		case !ours && strings.Contains(b.text, "chain KUBE-SERVICES {"):
			// nft prints iptables' extensions in a form that it can't load, or not at all.
			if !proxied {
				return b.file.errorAt(b.line, errors.New("these are iptables-nft rules, which nft can't show whole; give the output of iptables-save"))
			}
		case ours || redirects.MatchString(b.text):
			load = append(load, b)
		}
	}
	if !proxied && len(blocks) > 0 {
		return blocks[0].file.errorAt(blocks[0].line, errors.New("there is no kube-proxy table in this dump"))
	}
	if len(load) == 0 {
		return nil
	}
	return inNewNamespace(func() error {
		for _, b := range load {
			if err := b.load(ctx); err != nil && b.name == ruleset.ProxyTable {
				return err
			} else if err != nil {
				d.notes = append(d.notes, fmt.Sprintf("another program's table was not judged: %v", err))
			}
		}
		tables, err := nft.Read(ctx)
		for _, t := range tables {
			if !d.has(t.ID) {
				d.tables = append(d.tables, t)
				d.given[t.ID.Family] = d.given[t.ID.Family] || t.ID.Backend() == ruleset.BackendNFTables
			}
		}
		return err
	})
}

// load must be called within inNewNamespace.
func (b nftBlock) load(ctx context.Context) error {
	program, err := exec.LookPath("nft")
	if err != nil {
		if program, err = exec.LookPath("/usr/sbin/nft"); err != nil {
			return b.file.errorAt(b.line, errors.New("reading nft output needs the nft program; install nftables"))
		}
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, "-f", "-")
	cmd.Stdin, cmd.Stderr = strings.NewReader(b.text), &stderr
	if err = cmd.Run(); err == nil {
		return nil
	}
	line := b.line
	message, _, _ := strings.Cut(strings.TrimSpace(stderr.String()), "\n")
	if m := regexp.MustCompile(`^[^:]*:(\d+):[\d-]+: Error: (.*)`).FindStringSubmatch(message); m != nil {
		n, _ := strconv.Atoi(m[1])
		line, message = line+n-1, m[2]
	}
	return b.file.errorAt(line, fmt.Errorf("nft can't load table %s %s: %q (%w)", b.family, b.name, message, err))
}
