package capture

import (
	"archive/tar"
	"cmp"
	"compress/flate"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/kernel/ipvs"
	"proxyhealth_exporter/internal/read/kernel/nft"
	"proxyhealth_exporter/internal/read/kubeproxy"
)

var (
	errNotSnapshot = errors.New(`not a snapshot, which is a gzipped tar that "proxyhealth_exporter snapshot" writes; ` +
		"give saved rules with --rules")
	errUnpacksTooLarge = fmt.Errorf("the snapshot unpacks to more than the limit of %d MiB", maxSize>>20)
)

// archive is what has been read of a snapshot file.
type archive struct {
	manifest *manifest
	seen     map[string]bool
	// damage is the first fault in a file's content. It waits for the manifest, whose version may explain it.
	damage error

	tables  []*ruleset.Table
	text    savedText
	objects *objects
	proxy   *savedProxy
	host    *savedHost
	health  kubeproxy.HealthAnswers
	details snapshot.Details
	// ipvsSets holds kube-proxy's ipsets, which are all that an older snapshot has.
	ipsets, ipvsSets []ruleset.IPSet
}

// readSnapshot reads a snapshot file in one pass. Its files may come in any order, as after repacking.
func readSnapshot(r io.Reader) (*snapshot.Snapshot, error) {
	a := &archive{seen: map[string]bool{}, text: savedText{iptables: map[ruleset.TableID]string{}}}
	err := eachMember(r, a.add)
	_, corrupt := errors.AsType[flate.CorruptInputError](err)
	foreign := errors.Is(err, io.EOF) || errors.Is(err, gzip.ErrHeader) || errors.Is(err, tar.ErrHeader)
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return nil, errors.New("the snapshot is truncated; copy it again")
	case corrupt || errors.Is(err, gzip.ErrChecksum) || foreign && a.manifest != nil:
		return nil, errors.New("the snapshot is damaged; copy it again as binary data, and not through a terminal")
	case foreign:
		return nil, errNotSnapshot
	case err != nil:
		return nil, err
	case a.manifest == nil:
		return nil, fmt.Errorf("it has no %s, so it is %w", manifestFile, errNotSnapshot)
	case a.damage != nil:
		return nil, a.damage
	}
	for _, name := range a.manifest.Files {
		if !a.seen[name] {
			return nil, fmt.Errorf("the snapshot is truncated: it lacks %.60q", name)
		}
	}
	return a.snapshot(), nil
}

func (a *archive) add(name string, content io.Reader) error {
	if name == manifestFile {
		return a.readManifest(content)
	}
	if a.damage == nil {
		if err := a.readMember(name, content); err != nil {
			a.damage = damaged(name, err)
		}
	}
	return nil
}

// damaged quotes the cause, which may repeat anything that the file holds.
func damaged(name string, cause error) error {
	return fmt.Errorf("the snapshot's %s is damaged: %.300q", name, cause.Error())
}

func readJSON(r io.Reader, into any) error {
	data, err := io.ReadAll(r)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, into)
}

func (a *archive) readManifest(r io.Reader) error {
	var (
		data json.RawMessage
		m    = &manifest{}
		// A later version may give any other field another type.
		head struct {
			Version int `json:"format_version"`
		}
	)
	err := readJSON(r, &data)
	switch err := cmp.Or(err, json.Unmarshal(data, &head), json.Unmarshal(data, m)); {
	case head.Version > formatVersion:
		return fmt.Errorf("the snapshot has format version %d, and this program reads up to version %d; "+
			"use a newer release", head.Version, formatVersion)
	case err != nil:
		return damaged(manifestFile, err)
	case m.FormatVersion < 1:
		return fmt.Errorf("its %s has no format_version, so it is %w", manifestFile, errNotSnapshot)
	case a.manifest != nil:
		return errors.New("it holds two snapshots; check one node at a time")
	case m.ByteOrder != nativeByteOrder() && slices.Contains(m.Files, nftablesFile):
		return fmt.Errorf("the snapshot's byte order is %.10q; read it on a machine of the node's kind", m.ByteOrder)
	}
	a.manifest = m
	return nil
}

// readMember passes over a file that it doesn't know.
func (a *archive) readMember(name string, r io.Reader) error {
	id, isListing := listingID(name)
	read := map[string]func() error{
		nftablesFile:        func() error { return a.readNFTables(r) },
		objectsFile:         func() error { return a.readObjects(r) },
		kubeProxyFile:       func() error { return readJSON(r, &a.proxy) },
		hostFile:            func() error { return a.readHost(r) },
		ipsetsFile:          func() error { return readJSON(r, &a.ipsets) },
		healthFile:          func() error { return readJSON(r, &a.health) },
		detailsFile:         func() error { return readJSON(r, &a.details) },
		ipvsName(inet.IPv4): func() error { return a.readIPVS(inet.IPv4, r) },
		ipvsName(inet.IPv6): func() error { return a.readIPVS(inet.IPv6, r) },
	}[name]
	if isListing {
		read = func() error { return a.readListing(id, r) }
	}
	twice := a.seen[name]
	a.seen[name] = true
	switch {
	case read == nil:
		return nil
	case twice:
		return errors.New("it is there twice")
	}
	return read()
}

func (a *archive) readNFTables(r io.Reader) (err error) {
	if a.text.nftables, err = nft.Replay(r); err == nil {
		a.tables = append(a.tables, a.text.nftables.Tables...)
	}
	return err
}

func (a *archive) readHost(r io.Reader) error {
	data, err := io.ReadAll(r)
	if err != nil {
		return err
	}
	var old spannedHost
	if err := cmp.Or(json.Unmarshal(data, &a.host), json.Unmarshal(data, &old)); err != nil || a.host == nil {
		return err
	}
	old.addRouting(a.host.Network)
	return nil
}

func (a *archive) readIPVS(f inet.Family, r io.Reader) error {
	var state ipvs.State
	if err := readJSON(r, &state); err != nil {
		return err
	}
	a.tables = append(a.tables, state.Table(f, nil))
	a.ipvsSets = append(a.ipvsSets, state.IPSets...)
	return nil
}

func (a *archive) readObjects(r io.Reader) error {
	text, err := io.ReadAll(r)
	if err != nil {
		return err
	}
	a.objects = newObjects()
	return a.objects.parse(text)
}

func (a *archive) readListing(id ruleset.TableID, r io.Reader) error {
	data, err := io.ReadAll(r)
	if err != nil {
		return err
	}
	a.text.iptables[id] = string(data)
	listing, err := parseListing(a.text.iptables[id])
	if err != nil {
		return err
	}
	table, err := listing.Table(id, nil)
	a.tables = append(a.tables, table)
	return err
}

func (a *archive) snapshot() *snapshot.Snapshot {
	m := a.manifest
	s := &snapshot.Snapshot{At: m.Time, NodeName: m.Node, Saved: &snapshot.Saved{
		IPTablesVariantUnknown: m.IPTablesVariantUnknown, Notes: m.Notes, Text: &a.text,
		IPSet: ipsetLookup(slices.Concat(a.ipvsSets, a.ipsets)),
	}}
	s.Details = a.details
	s.Details.Kernel = m.Kernel
	for _, f := range inet.Families() {
		family := m.family(f)
		s.Saved.Given[f], s.Saved.Partial[f], s.Rules[f] = family.Given, family.Partial, a.rules(family.Readers)
	}
	if a.proxy != nil {
		s.KubeProxy = a.proxy.reading(m.Time)
	}
	if s.HealthAnswers = a.health; a.host != nil {
		s.Host, s.HostStatus = a.host.Network, a.host.status(m.Time)
	}
	if m.API != nil {
		s.Saved.PartialObjects = m.API.Partial
		s.API = snapshot.API{Given: true, Status: m.API.status(m.Time), BehindSince: m.API.BehindSince}
	}
	if m.API != nil && a.objects != nil {
		s.API.Synced, s.API.Cluster = true, a.objects.seenFrom(m.Node)
		restoreNodes(s.API.Cluster, m.API.EndpointNodes)
	}
	if n := justChanged(s.API.Cluster, m.Time); n > 0 {
		s.Saved.Notes = append(s.Saved.Notes, fmt.Sprintf("%d of the EndpointSlices changed in the %v "+
			"before the snapshot, so a mismatch in one may be a change in flight", n, inFlight))
	}
	return s
}

// restoreNodes makes up for what earlier snapshots lack. They kept no name but this node's, and unless toldWhich, not
// even which endpoints had one: every endpoint is then taken to be on some node.
func restoreNodes(objects service.Cluster, toldWhich bool) {
	_, all := objects.Lists()
	for _, slice := range all {
		for i := range slice.Endpoints {
			e := &slice.Endpoints[i]
			if e.HasNode = e.HasNode || !toldWhich; e.Node.String() == otherNode {
				e.Node = service.NodeName{}
			}
		}
	}
}

// rules gives each reader the tables that it had read.
func (a *archive) rules(readers []readerManifest) []snapshot.Rules {
	if len(readers) == 0 {
		return savedRules(a.tables, a.manifest.Time)
	}
	var all []snapshot.Rules
	left := a.tables
	for _, reader := range readers {
		r := snapshot.Rules{Source: reader.Source, Backends: reader.Backends}
		r.Status, r.Changed = reader.status(a.manifest.Time), a.manifest.Time
		left = slices.DeleteFunc(slices.Clone(left), func(t *ruleset.Table) bool {
			mine := slices.ContainsFunc(reader.Backends, func(b dataplane.Backend) bool {
				ids := b.Tables(t.ID.Family)
				return len(ids) > 0 && ids[0].Engine == t.ID.Engine
			})
			if mine {
				r.Tables = append(r.Tables, t)
			}
			return mine
		})
		all = append(all, r)
	}
	return all
}

// inFlight is about how long kube-proxy may take to apply a change.
const inFlight = 5 * time.Second

func justChanged(objects service.Cluster, at time.Time) (n int) {
	_, all := objects.Lists()
	for _, slice := range all {
		if slice.Triggered.After(at.Add(-inFlight)) {
			n++
		}
	}
	return n
}
