package nft

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/cow"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
	"proxyhealth_exporter/internal/show/nftext"
)

// store holds the messages of chains and sets: the kernel, or a saved ruleset.
type store interface {
	// declaration returns nil for what doesn't exist.
	declaration(address) nfnl.Attrs
	// content returns a chain's rules or a set's elements, and whether they could be read whole.
	content(a address, anonymous bool) ([]nfnl.Attrs, bool)
}

// onDemand is a [ruleset.OnDemand] that remembers its answers.
type onDemand struct {
	store   store
	decoder decoder
	chains  map[address]*ruleset.Chain
	sets    map[address]*ruleset.Set
}

func newOnDemand(s store) *onDemand {
	return &onDemand{store: s, chains: map[address]*ruleset.Chain{}, sets: map[address]*ruleset.Set{}}
}

// NewOnDemand returns an OnDemand for the calling thread's network namespace. It reads a chain or a set when that
// is first asked for, and lasts until done is called or ctx ends.
func NewOnDemand(ctx context.Context) (_ ruleset.OnDemand, done func(), _ error) {
	conn, err := nfnl.Dial(ctx)
	if err != nil {
		return nil, nil, err
	}
	return newOnDemand(kernelStore{conn}), conn.Close, nil
}

func (o *onDemand) Chain(table ruleset.TableID, name string) *ruleset.Chain {
	a := address{table, object{name: name}}
	if _, asked := o.chains[a]; !asked && table.Engine == ruleset.NFTables {
		o.chains[a] = o.readChain(a)
	}
	return o.chains[a]
}

func (o *onDemand) Set(table ruleset.TableID, name string) *ruleset.Set {
	a := address{table, object{name, true}}
	if _, asked := o.sets[a]; !asked && table.Engine == ruleset.NFTables {
		o.sets[a] = o.readSet(a)
	}
	return o.sets[a]
}

func (o *onDemand) readChain(a address) *ruleset.Chain {
	declaration := o.store.declaration(a)
	if declaration == nil {
		return nil
	}
	rules, whole := o.store.content(a, false)
	sets := func(name string) (*ruleset.Set, bool) {
		at := address{a.table, object{name, true}}
		raw := &nftext.Set{Attrs: o.store.declaration(at)}
		if raw.Attrs == nil {
			return nil, false
		}
		if _, set, anonymous := decodeSet(raw.Attrs); anonymous && !set.Dynamic {
			var read bool
			raw.Elements, read = o.store.content(at, true)
			whole = whole && read
		}
		return setOfRule(raw)
	}
	c := decodeChain(a.table, declaration)
	var handles []uint64
	for _, attrs := range rules {
		m := splitRule(attrs)
		sum, _ := m.sum()
		c.Rules = append(c.Rules, o.decoder.decode(a.table, m, sum, sets))
		handles = append(handles, m.handle)
	}
	if !whole {
		return nil
	}
	c.Handles = ruleset.NewHandles(c.Handles.Chain(), handles)
	return &c
}

// setOfRule decodes a set for a rule that uses it, which needs the elements only of an anonymous one.
func setOfRule(raw *nftext.Set) (_ *ruleset.Set, anonymous bool) {
	_, set, anonymous := decodeSet(raw.Attrs)
	if !anonymous {
		return &set, false
	}
	for _, message := range raw.Elements {
		for e := range decodeElements(message) {
			set.List = append(set.List, e)
		}
	}
	return sealAnonymous(&set), true
}

func (o *onDemand) readSet(a address) *ruleset.Set {
	declaration := o.store.declaration(a)
	name, set, _ := decodeSet(declaration)
	if declaration == nil || set.Recent {
		return nil
	}
	messages, whole := o.store.content(a, false)
	if !whole {
		return nil
	}
	var elements cow.Builder[*ruleset.Element]
	for _, message := range messages {
		for e := range decodeElements(message) {
			elements.Put(new(e))
		}
	}
	set.Name, set.Keyed = name, elements.Freeze()
	return &set
}

// kernelStore is the store of a live node.
type kernelStore struct{ conn *nfnl.Conn }

func (k kernelStore) declaration(a address) nfnl.Attrs {
	typ, name := unix.NFT_MSG_GETCHAIN, uint16(unix.NFTA_CHAIN_NAME)
	if a.isSet {
		typ, name = unix.NFT_MSG_GETSET, unix.NFTA_SET_NAME
	}
	filter := nfnl.Attrs{}.AppendString(attrTable, a.table.Name).AppendString(name, a.name)
	return getOne(k.conn, request(typ, protoOfTable(a.table), filter))
}

func (k kernelStore) content(a address, anonymous bool) ([]nfnl.Attrs, bool) {
	if a.isSet {
		messages, err := readElements(k.conn, a, anonymous)
		return messages, err == nil
	}
	// No events tell what a commit during the dump has spoilt, so it is made again.
	r := rulesRequest(a.table, a.name)
	r.FollowsEvents = false
	for range maxSetbacks {
		if rules, err := dumpAll(k.conn, r); !errors.Is(err, nlsock.ErrInterrupted) {
			// A chain that was deleted meanwhile has no rules, and no error says so.
			return rules, err == nil && (len(rules) > 0 || k.declaration(a) != nil)
		}
	}
	return nil, false
}

// savedStore is the store of a saved ruleset.
type savedStore struct {
	declared map[address]nfnl.Attrs
	contents map[address][]nfnl.Attrs
}

func (s savedStore) declaration(a address) nfnl.Attrs { return s.declared[a] }

// content knows that format version 1 leaves out the elements of a set with timeouts. Later ones
// have a message even for an empty set.
func (s savedStore) content(a address, _ bool) ([]nfnl.Attrs, bool) {
	if a.isSet && s.contents[a] == nil {
		_, set, _ := decodeSet(s.declared[a])
		return nil, !set.Dynamic
	}
	return s.contents[a], true
}
