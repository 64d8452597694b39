package capture

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math"
	"strings"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
)

// Files names what was saved of a node. The path "-" is standard input.
type Files struct {
	// Snapshot is a file of the snapshot command. With it the other fields are ignored.
	Snapshot string
	// Rules holds the output of iptables-save, ip6tables-save or "nft list ruleset".
	Rules []string
	// Objects holds kubectl's output, and may be empty.
	Objects []string
	// NodeName picks one of the Nodes in Objects. It may be empty if there is only one.
	NodeName string
}

// Load reads the files. An error names the file, and the line where there is one.
// It may be a [NamespaceError].
func Load(ctx context.Context, files Files) (*snapshot.Snapshot, error) {
	if files.Snapshot != "" {
		return loadSnapshot(files, io.Discard)
	}
	e, err := loadDumps(ctx, files, usualPieceSize)
	if err != nil {
		return nil, err
	}
	return e.Snapshot, nil
}

// Pack reads the files as Load does, and returns a function that writes them as one snapshot file.
func Pack(ctx context.Context, files Files) (func(io.Writer) error, error) {
	if files.Snapshot == "" {
		e, err := loadDumps(ctx, files, math.MaxInt) // a snapshot holds the kernel's messages for a whole table
		return e.Write, err
	}
	var same bytes.Buffer
	_, err := loadSnapshot(files, &same)
	return func(w io.Writer) error {
		_, err := same.WriteTo(w)
		return err
	}, err
}

// loadSnapshot reads a snapshot file, and copies its bytes to echo.
func loadSnapshot(files Files, echo io.Writer) (*snapshot.Snapshot, error) {
	in, err := open(files.Snapshot)
	if err != nil {
		return nil, inFile(files.Snapshot, err)
	}
	defer in.close()
	if unpacksTooLarge(in.reader()) {
		return nil, inFile(files.Snapshot, errUnpacksTooLarge)
	}
	s, err := readSnapshot(io.TeeReader(in.reader(), echo))
	if err != nil {
		return nil, inFile(files.Snapshot, err)
	}
	s.Saved.OnDemand = s.Saved.Text.(*savedText).onDemand()
	return s, nil
}

// savedRules holds tables that no reader read.
func savedRules(tables []*ruleset.Table, at time.Time) []snapshot.Rules {
	backends := dataplane.Backends()
	return []snapshot.Rules{{
		Backends: backends[:], Snapshot: ruleset.Snapshot{Tables: tables, Status: outcome{}.status(at)},
	}}
}

func loadDumps(ctx context.Context, files Files, pieceSize int) (*Evidence, error) {
	rules, err := loadRules(ctx, files.Rules, pieceSize)
	if err != nil {
		return nil, err
	}
	saved, text := rules.saved, rules.text
	saved.Text, saved.OnDemand = &text, text.onDemand()
	saved.IPSet = ipsetLookup(nil)
	s := &Evidence{
		Snapshot: &snapshot.Snapshot{At: time.Now(), Saved: &saved}, NFTables: rules.nftables, IPTables: rules.listings,
	}
	for _, f := range inet.Families() {
		s.Rules[f] = savedRules(rules.tables, s.At)
	}
	if len(files.Objects) == 0 {
		return s, nil
	}

	o := newObjects()
	var names []string
	for _, path := range files.Objects {
		text, err := readText(path)
		if err == nil {
			err = o.parse(text)
		}
		if err != nil {
			return nil, inFile(path, err)
		}
		names = append(names, nameOf(path))
	}
	node, err := o.pickNode(files.NodeName)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", strings.Join(names, " with "), err)
	}
	o.notePartial(s.Saved, rules.servesSystem)
	s.NodeName, s.API = node.Name, snapshot.API{Given: true, Synced: true, Cluster: o.seenFrom(node.Name)}
	s.API.Status = outcome{}.status(s.At)
	return s, nil
}
