package netfilter_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/firewall"
	"proxyhealth_exporter/internal/lab/spell"
	"proxyhealth_exporter/internal/netfilter"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/iptsave"
	"proxyhealth_exporter/internal/read/kernel/host"
	"proxyhealth_exporter/internal/read/kernel/ipset"
	"proxyhealth_exporter/internal/read/kernel/legacy"
	"proxyhealth_exporter/internal/read/kernel/nft"
)

func TestMain(m *testing.M) { lab.Main(m) }

// trial is a call, with what the kernel did and what the evaluator says.
type trial struct {
	firewall.Call
	real   lab.Result
	result *netfilter.Result
	// ends holds what a client would see of each fate.
	ends      []outcome
	undecided []netfilter.StepIndex
}

// outcome is the two ends as the server sees them, or zero for a connection that fails.
type outcome struct {
	server netip.AddrPort
	client netip.Addr
}

// try reads a node with the exporter's readers, or with fromText its iptables rules from iptables-save.
// It makes each call, evaluates it, and hands both to visit.
func try(t *testing.T, n *firewall.Node, calls []firewall.Call, fromText bool, visit func(*trial)) {
	t.Helper()
	tables := mirrored(t, n)
	err := n.Do(func() error {
		network, hostErr := host.Read(t.Context(), nil)
		xtables, legacyErr := legacy.Read(n.Family)
		onDemand, done, err := nft.NewOnDemand(t.Context())
		if err := errors.Join(hostErr, legacyErr, err); err != nil {
			return err
		}
		defer done()
		ipsets := ipset.NewReader(t.Context())
		defer ipsets.Close()
		source := &netfilter.Plain{OnDemand: ruleset.FirstOf{onDemand, legacy.NewOnDemand()}, ReadIPSet: ipsets.IPSet}
		tables = slices.Concat(tables, xtables)
		if fromText {
			tables, source.OnDemand = saved(t, n, tables, onDemand)
		}

		state := network.Of(n.Family).Routing
		e := netfilter.New(netfilter.Node{
			Family: n.Family, Routing: state, Chains: baseChains(n.Family, tables), Source: source,
		})
		places := n.Places()
		for _, c := range calls {
			q := netfilter.Question{Protocol: c.Protocol, To: netip.AddrPortFrom(c.To.Addr, c.Port), From: c.Source()}
			q.Arrival.Link = state.LinkNamed(c.From.Link)
			visit(newTrial(c, n.Dial(t, c), e.Evaluate(q), places))
		}
		return ipsets.Err()
	})
	if err != nil {
		t.Fatal(err)
	}
}

// mirrored returns the tables of a mirror's first dump.
func mirrored(t *testing.T, n *firewall.Node) []*ruleset.Table {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	mirror := nft.New(time.Hour, slog.New(slog.DiscardHandler), stop)
	err := n.Do(func() error {
		mirror.Run(ctx)
		return mirror.Snapshot(n.Family).Status.Err
	})
	if err != nil {
		t.Fatal(err)
	}
	return mirror.Snapshot(n.Family).Tables
}

// saved replaces the tables of iptables with what iptables-save prints of them.
func saved(
	t *testing.T, n *firewall.Node, tables []*ruleset.Table, native ruleset.OnDemand,
) ([]*ruleset.Table, ruleset.OnDemand) {
	decoders := map[ruleset.TableID]dataplane.ChainDecoder{}
	for _, variant := range []string{"nft", "legacy"} {
		dumps, err := iptsave.ParseDumps(n.Run(t, n.IPTables(variant)+"-save"))
		if err != nil {
			t.Fatal(err)
		}
		if len(dumps) == 0 {
			continue
		}
		for i, text := range dumps[0].Texts {
			id := dumps[0].Tables[i].ID
			listing, err := iptsave.ParseListing(strings.Split(strings.TrimSpace(text), "\n"))
			if err != nil {
				t.Fatal(err)
			}
			decoders[id] = listing.Decoder(id)
			tables = slices.DeleteFunc(tables, func(old *ruleset.Table) bool { return old.ID == id })
			tables = append(tables, dumps[0].Tables[i])
		}
	}
	fromText := dataplane.IPTablesOnDemand(func(id ruleset.TableID) dataplane.ChainDecoder { return decoders[id] })
	return tables, ruleset.FirstOf{fromText, native}
}

func newTrial(c firewall.Call, got lab.Result, result *netfilter.Result, places []firewall.Place) *trial {
	hostOf := func(addr netip.Addr) string {
		if at := slices.IndexFunc(places, func(p firewall.Place) bool { return p.Addr == addr }); at >= 0 {
			return places[at].Host
		}
		return ""
	}
	// The evaluator takes what lies beyond the node to work. There, an address that nobody has
	// gives no answer, and neither does a host that is called from another of its own addresses.
	seen := func(f *netfilter.Fate) outcome {
		server := hostOf(f.Server.Addr())
		silent := server == "" || server == hostOf(f.Client.Addr) && f.Server.Addr() != f.Client.Addr
		if f.Cause != netfilter.Completed || silent && f.Exit.Kind != "local" {
			return outcome{}
		}
		return outcome{f.Server, f.Client.Addr}
	}
	tr := &trial{Call: c, real: got, result: result}
	for i := range result.Fates {
		tr.ends = append(tr.ends, seen(&result.Fates[i]))
	}
	var classes []outcome
	tr.undecided = result.Undecided(func(f *netfilter.Fate) uint8 {
		if !slices.Contains(classes, seen(f)) {
			classes = append(classes, seen(f))
		}
		return uint8(slices.Index(classes, seen(f)))
	})
	return tr
}

// contradicted reports whether what happened is not among the fates.
func (tr *trial) contradicted() bool {
	unknown := func(f netfilter.Fate) bool { return f.Cause == netfilter.Unknown }
	return !slices.Contains(tr.ends, outcome{tr.real.Server, tr.real.Client}) &&
		!slices.ContainsFunc(tr.result.Fates, unknown)
}

func (tr *trial) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%v: %v\n", tr.Call, tr.real)
	for i := range tr.result.Fates {
		f := &tr.result.Fates[i]
		fmt.Fprintf(&b, "fate: cause %d for packet %d, from %v to %v\n", f.Cause, f.Role, f.Client.Addr, f.Server)
		for _, at := range tr.result.Path(f) {
			fmt.Fprintf(&b, "  %s\n", describe(&tr.result.Steps[at]))
		}
	}
	for _, at := range tr.undecided {
		fmt.Fprintf(&b, "undecided: %s\n", describe(&tr.result.Steps[at]))
	}
	return b.String()
}

func describe(s *netfilter.Step) string {
	text := fmt.Sprintf("packet %d, mark %#x:", s.Role, s.Mark)
	switch {
	case s.Way != nil:
		text += fmt.Sprintf(" route %s %v", s.Way.Kind, s.Way.Hop)
	case s.Rule() != nil:
		text += fmt.Sprintf(" %s %s: %s", s.Table.ID.Name, s.Chain.Name, spell.Rule(*s.Rule()))
	case s.Chain != nil:
		text += fmt.Sprintf(" %s %s", s.Table.ID.Name, s.Chain.Name)
	}
	if s.Basis != netfilter.Known {
		text += fmt.Sprintf(" (%v: %t)", s.Test, !s.Skipped)
	}
	return text
}

// baseChains returns every chain that a hook runs for a family's packets.
func baseChains(f inet.Family, tables []*ruleset.Table) (chains []netfilter.BaseChain) {
	for _, table := range tables {
		if table.Dormant || !table.ID.Dual && table.ID.Family != f {
			continue
		}
		for _, chain := range table.Chains.All() {
			if chain.Base != nil {
				chains = append(chains, netfilter.BaseChain{Table: table, Chain: chain})
			}
		}
	}
	return chains
}
