package nft

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/show/nftext"
	"proxyhealth_exporter/internal/show/ruletext"
)

// Text is a [ruletext.Source] for nf_tables, for one goroutine.
type Text struct {
	conn    *nfnl.Conn
	decoder decoder
	// iptables remembers whether each table is iptables-nft's.
	iptables map[ruleset.TableID]bool
	// interfaces is read at once, since a later call may come from a thread in another namespace.
	interfaces []net.Interface
}

// NewText returns a Text for the calling thread's network namespace. It lasts until Close, or until ctx ends.
func NewText(ctx context.Context) (*Text, error) {
	conn, err := nfnl.Dial(ctx)
	interfaces, _ := net.Interfaces() // without them a rule shows an index, as in nft
	return &Text{conn: conn, iptables: map[ruleset.TableID]bool{}, interfaces: interfaces}, err
}

// Close releases the socket.
func (t *Text) Close() { t.conn.Close() }

// Chain reads a chain from the kernel, and words it as the tool that wrote it would.
func (t *Text) Chain(_ context.Context, table ruleset.TableID, chain string) (ruletext.Chain, error) {
	lines, err := t.chain(table, chain)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, fmt.Errorf("read chain %q in nf_tables table %q: %w", chain, table.Name, err)
	}
	return lines, nil
}

func (t *Text) chain(table ruleset.TableID, chain string) (ruletext.Chain, error) {
	// Rules are found by their Sum, so a commit during the dump can hide one but never mislabel it.
	rules, err := dumpAll(t.conn, rulesRequest(table, chain))
	if err != nil {
		return nil, err
	}
	lines := ruletext.Chain{}
	for _, attrs := range rules {
		sets := map[string]*nftext.Set{}
		rule := nftext.Rule{Family: protoOfTable(table), Attrs: attrs, IPSet: t.ipsetName, Interface: t.interfaceName}
		rule.Set = func(name string) *nftext.Set {
			if sets[name] == nil {
				sets[name] = t.set(table, name)
			}
			return sets[name]
		}
		lines[t.sum(table, rule)] = t.line(table, rule)
	}
	return lines, nil
}

// line words a rule in the dialect of its table.
func (t *Text) line(table ruleset.TableID, rule nftext.Rule) string {
	if t.isIPTables(table) {
		if text, ok := nftext.IPTables(rule); ok {
			return text
		}
	}
	return nftext.NFT(rule)
}

// sum returns the Sum that the mirror gives a rule.
func (t *Text) sum(table ruleset.TableID, rule nftext.Rule) uint64 {
	m := splitRule(rule.Attrs)
	sum, usesSet := m.sum()
	if !usesSet {
		return sum
	}
	return t.decoder.decode(table, m, sum, func(name string) (*ruleset.Set, bool) {
		raw := rule.Set(name)
		if raw == nil {
			return nil, false
		}
		return setOfRule(raw)
	}).Sum
}

// isIPTables tells iptables-nft's tables from native ones of the same name, by the names of their base chains.
func (t *Text) isIPTables(table ruleset.TableID) bool {
	is, known := t.iptables[table]
	if known || !dataplane.ToolOf(table).IPTables() {
		return is
	}
	for _, name := range dataplane.BuiltInChains() {
		is = is || kernelStore{t.conn}.declaration(address{table, object{name: name}}) != nil
	}
	t.iptables[table] = is
	return is
}

// set reads a set, with its elements if it is anonymous. It returns nil for one that has gone.
func (t *Text) set(table ruleset.TableID, name string) *nftext.Set {
	a := address{table, object{name, true}}
	set := &nftext.Set{Attrs: kernelStore{t.conn}.declaration(a)}
	var err error
	if _, _, anonymous := decodeSet(set.Attrs); anonymous {
		set.Elements, err = readElements(t.conn, a, true)
	}
	if set.Attrs == nil || err != nil {
		return nil
	}
	return set
}

// ipsetName is only asked for a set that a rule uses, so the request can't make the kernel load the ipset module.
func (t *Text) ipsetName(index int) string {
	// From linux/netfilter/ipset/ip_set.h.
	const getByIndex, version, attrProtocol, attrName, attrIndex = 15, 7, 1, 2, 11
	attrs, _ := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: attrProtocol, Data: []byte{version}},
		{Type: attrIndex | unix.NLA_F_NET_BYTEORDER, Data: binary.BigEndian.AppendUint16(nil, uint16(index))},
	})
	answer := getOne(t.conn, nfnl.Request{Subsystem: unix.NFNL_SUBSYS_IPSET, Type: getByIndex, Attrs: attrs})
	return string(answer.Find(attrName).Text())
}

func (t *Text) interfaceName(index int) string {
	for _, i := range t.interfaces {
		if i.Index == index {
			return i.Name
		}
	}
	return ""
}
