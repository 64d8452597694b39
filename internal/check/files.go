package check

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"proxyhealth_exporter/internal/bundle"
	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/iptsave"
	"proxyhealth_exporter/internal/ruleset"
)

// file is a dump's name and its text in UTF-8.
type file struct{ Name, Text string }

func (f file) errorAt(line int, err error) error { return fmt.Errorf("%s:%d: %w", f.Name, line, err) }

func readFiles(paths []string) ([]file, error) {
	if files, ok, err := inheritedFiles(); ok {
		return files, err
	}
	var files []file
	for _, path := range paths {
		text, err := bundle.ReadText(path)
		if err != nil {
			return nil, err
		}
		files = append(files, file{bundle.Name(path), string(text)})
	}
	return files, nil
}

// dumps is what a set of files holds.
type dumps struct {
	tables []*ruleset.Table
	// given is set for a family that some dump is of.
	given inet.PerFamily[bool]
	notes []string
}

func (d *dumps) has(id ruleset.TableID) bool {
	return slices.ContainsFunc(d.tables, func(t *ruleset.Table) bool { return t.ID == id })
}

func loadRules(ctx context.Context, paths []string) (*dumps, error) {
	files, err := readFiles(paths)
	if err != nil {
		return nil, err
	}
	d := &dumps{}
	var blocks []nftBlock
	// partial holds an error for each family that stands unless some file has its nat table.
	var partial inet.PerFamily[error]
	for _, f := range files {
		saved, err := iptsave.ParseDumps(f.Text)
		if at := (*iptsave.LineError)(nil); errors.As(err, &at) {
			return nil, f.errorAt(at.Line, at.Err)
		}
		listed, err := findNFT(f)
		if err != nil {
			return nil, err
		}
		if len(saved) == 0 && len(listed) == 0 {
			return nil, f.errorAt(1, errors.New(`not the output of iptables-save, ip6tables-save or "nft list": it has no table`))
		}
		for _, dump := range saved {
			if err := d.add(dump); err != nil {
				return nil, f.errorAt(dump.Line, err)
			}
			if dump.Proxied {
				partial[dump.Family] = f.errorAt(dump.Line, fmt.Errorf("the %v dump has no nat table: it is truncated or partial", dump.Family))
			}
		}
		blocks = append(blocks, listed...)
	}
	for _, f := range inet.Families() {
		if partial[f] != nil && !d.has(ruleset.BackendLegacy.Tables(f)[0]) && !d.has(ruleset.BackendIPTNFT.Tables(f)[0]) {
			return nil, partial[f]
		}
	}
	err = d.addNFT(ctx, blocks)
	if errors.Is(err, errNoNamespace) {
		return nil, &namespaceError{files: files, cause: err}
	}
	return d, err
}

func (d *dumps) add(dump iptsave.Dump) error {
	d.given[dump.Family] = true
	for _, t := range dump.Tables {
		if d.has(t.ID) {
			return fmt.Errorf("the %v table %s is given twice; check one node at a time", dump.Family, t.ID.Name)
		}
		d.tables = append(d.tables, t)
	}
	return nil
}
