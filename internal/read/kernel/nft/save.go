package nft

import (
	"bytes"
	"cmp"
	"compress/flate"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/show/nftext"
)

// savedLine is one netlink message in a saved ruleset. docs/snapshot.md describes the format,
// which must stay readable for ever. So it holds the kernel's bytes, and nothing that we decoded.
type savedLine struct {
	Type   string `json:"type"`
	Family string `json:"family"`
	Table  string `json:"table"`
	// Name is the chain's or the set's.
	Name    string `json:"name,omitempty"`
	Text    string `json:"text,omitempty"`
	Netlink []byte `json:"netlink"`
}

// savedTypes and savedFamilies give the words of a savedLine.
func savedTypes() map[uint8]string {
	return map[uint8]string{
		unix.NFT_MSG_NEWTABLE: "table", unix.NFT_MSG_NEWCHAIN: "chain", unix.NFT_MSG_NEWSET: "set",
		unix.NFT_MSG_NEWSETELEM: "elements", unix.NFT_MSG_NEWRULE: "rule",
	}
}

func savedFamilies() map[uint8]string {
	return map[uint8]string{
		unix.NFPROTO_IPV4: "ip", unix.NFPROTO_IPV6: "ip6", unix.NFPROTO_INET: "inet",
		unix.NFPROTO_NETDEV: "netdev", unix.NFPROTO_BRIDGE: "bridge",
	}
}

// address locates a table, or with a name one of its chains or sets.
type address struct {
	table ruleset.TableID
	object
}

// addressOf returns what a message is about: for a rule its chain, and for elements their set.
func addressOf(m nfnl.Message) (a address, ok bool) {
	var name uint16
	switch m.Type {
	case unix.NFT_MSG_NEWTABLE, unix.NFT_MSG_DELTABLE, msgDestroyTable:
	case unix.NFT_MSG_NEWCHAIN, unix.NFT_MSG_DELCHAIN, msgDestroyChain:
		name = unix.NFTA_CHAIN_NAME
	case unix.NFT_MSG_NEWRULE, unix.NFT_MSG_DELRULE, msgDestroyRule, unix.NFT_MSG_GETRULE:
		name = unix.NFTA_RULE_CHAIN
	case unix.NFT_MSG_NEWSET, unix.NFT_MSG_DELSET, msgDestroySet:
		name, a.isSet = unix.NFTA_SET_NAME, true
	case unix.NFT_MSG_NEWSETELEM, unix.NFT_MSG_DELSETELEM, msgDestroySetElem, unix.NFT_MSG_GETSETELEM:
		name, a.isSet = unix.NFTA_SET_ELEM_LIST_SET, true
	default:
		return a, false
	}
	if name != 0 {
		a.name = string(m.Attrs.Find(name).Text())
	}
	a.table, ok = tableID(m.Family, string(m.Attrs.Find(attrTable).Text()))
	return a, ok
}

func (a address) compare(b address) int {
	return cmp.Or(cmp.Compare(protoOfTable(a.table), protoOfTable(b.table)),
		cmp.Compare(a.table.Name, b.table.Name), cmp.Compare(a.name, b.name))
}

// Saved is one whole generation of nf_tables, as lines of JSON that [Replay] reads.
// The rules are kept compressed, since those of iptables-nft take a kilobyte each.
type Saved struct {
	// head has every line but the rules'.
	head  []byte
	rules bytes.Buffer
	// runs divides the rules by chain, in the order in which the chains were read.
	runs []run
	// ipsets holds the index of each ipset that a rule names.
	ipsets map[uint16]bool
}

type run struct {
	size int64
	// outdated is set if the chain changed afterwards.
	outdated bool
}

// Size returns how many bytes WriteTo writes.
func (s *Saved) Size() int64 {
	size := int64(len(s.head))
	for _, r := range s.runs {
		if !r.outdated {
			size += r.size
		}
	}
	return size
}

// WriteTo writes the lines.
func (s *Saved) WriteTo(w io.Writer) (int64, error) {
	if _, err := w.Write(s.head); err != nil {
		return 0, err
	}
	rules, buffer := flate.NewReader(bytes.NewReader(s.rules.Bytes())), make([]byte, 32<<10)
	for _, r := range s.runs {
		to := w
		if r.outdated {
			to = io.Discard
		}
		if _, err := io.CopyBuffer(to, io.LimitReader(rules, r.size), buffer); err != nil {
			return 0, err
		}
	}
	return s.Size(), nil
}

// Save copies the tables of the calling thread's network namespace. Like the mirror, it
// reads again what a commit touches meanwhile, so it ends however busy the node is.
func Save(ctx context.Context) (saved *Saved, err error) {
	const attempts = 5 // a full sync of a large cluster overflows the queue of events
	for range attempts {
		if saved, err = saveOnce(ctx); !errors.Is(err, errOutOfStep) {
			break
		}
	}
	return saved, err
}

// saver is a Saved in the making.
type saver struct {
	Saved
	*connection
	text   *Text
	packer *flate.Writer

	types, families map[uint8]string
	// declared holds the message of each table and chain.
	declared map[address]nfnl.Attrs
	sets     map[address]*nftext.Set
	// runOf has the index of each chain's current run.
	runOf map[address]int
	// unread holds the chains and sets whose content is not known.
	unread map[address]bool
}

func saveOnce(ctx context.Context) (_ *Saved, err error) {
	s := &saver{
		types: savedTypes(), families: savedFamilies(), declared: map[address]nfnl.Attrs{},
		sets: map[address]*nftext.Set{}, runOf: map[address]int{}, unread: map[address]bool{},
	}
	if s.connection, err = connect(ctx, &tally{}, nil, defaultQueue); err != nil {
		return nil, err
	}
	defer s.close()
	if s.text, err = NewText(ctx); err != nil {
		return nil, err
	}
	defer s.text.Close()
	if s.packer, err = flate.NewWriter(&s.rules, flate.BestSpeed); err != nil {
		return nil, err
	}
	s.observe = s.note
	if err := s.list(); err != nil {
		return nil, err
	}
	for setbacks := 0; len(s.unread) > 0; {
		if err := s.readSome(); err != nil {
			return nil, err
		}
		left := len(s.unread)
		if _, err := s.settle(); err != nil {
			return nil, err
		}
		if left == 0 {
			if setbacks++; setbacks > maxSetbacks {
				return nil, errTooBusy
			}
		}
	}
	s.writeHead()
	err = s.packer.Close()
	saved := s.Saved
	return &saved, err
}

// note takes in an event, or an entry of a list.
func (s *saver) note(m nfnl.Message) {
	a, ok := addressOf(m)
	if !ok {
		return
	}
	if i, ok := s.runOf[a]; ok {
		s.runs[i].outdated = true
	}
	if a.name != "" {
		s.unread[a] = true
	}
	switch m.Type {
	case unix.NFT_MSG_NEWTABLE, unix.NFT_MSG_NEWCHAIN:
		s.declared[a] = bytes.Clone(m.Attrs)
	case unix.NFT_MSG_NEWSET:
		s.sets[a] = &nftext.Set{Attrs: bytes.Clone(m.Attrs)}
	case unix.NFT_MSG_DELTABLE, msgDestroyTable, unix.NFT_MSG_DELCHAIN, msgDestroyChain:
		delete(s.declared, a)
	case unix.NFT_MSG_DELSET, msgDestroySet:
		delete(s.sets, a)
	}
}

// readSome reads what is unread, for so short a time that events don't pile up.
func (s *saver) readSome() error {
	end := time.Now().Add(roundLength)
	for a := range s.unread {
		var err error
		if a.isSet {
			err = s.readSet(a)
		} else {
			err = s.readChain(a)
		}
		// What has just been deleted is absent; its event follows.
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("read %q in nf_tables table %q: %w", a.name, a.table.Name, err)
		}
		if time.Now().After(end) {
			break
		}
	}
	return nil
}

// readSet leaves out what packets add to a set, since that is clients' addresses, and no verdict uses it.
func (s *saver) readSet(a address) error {
	delete(s.unread, a)
	set := s.sets[a]
	if set == nil {
		return nil
	}
	_, decoded, anonymous := decodeSet(set.Attrs)
	if decoded.Recent {
		return nil
	}
	var err error
	set.Elements, err = readElements(s.queries, a, anonymous)
	// A set whose elements expire too fast to be counted stays unread, which need not spoil the rest.
	if decoded.Dynamic && errors.Is(err, errTooBusy) {
		return nil
	}
	return err
}

func (s *saver) readChain(a address) error {
	delete(s.unread, a)
	if s.declared[a] == nil {
		return nil
	}
	var (
		lines  bytes.Buffer
		setErr error
	)
	rule := nftext.Rule{Family: protoOfTable(a.table), IPSet: s.text.ipsetName, Interface: s.text.interfaceName}
	rule.Set = func(name string) *nftext.Set {
		set := address{a.table, object{name, true}}
		if s.unread[set] {
			setErr = cmp.Or(setErr, s.readSet(set))
		}
		return s.sets[set]
	}
	err := s.long[a.table.Family].Dump(rulesRequest(a.table, a.name), func(m nfnl.Message) error {
		rule.Attrs = m.Attrs
		s.noteIPSets(m.Attrs)
		s.writeLine(&lines, m.Type, a, s.text.line(a.table, rule), m.Attrs)
		return nil
	})
	if err := cmp.Or(err, setErr); err != nil {
		return err
	}
	s.runOf[a], s.runs = len(s.runs), append(s.runs, run{size: int64(lines.Len())})
	_, err = lines.WriteTo(s.packer)
	return err
}

func (s *saver) writeLine(to *bytes.Buffer, typ uint8, a address, text string, attrs nfnl.Attrs) {
	e := json.NewEncoder(to)
	e.SetEscapeHTML(false)
	// Strings and bytes always encode.
	_ = e.Encode(savedLine{s.types[typ], s.families[protoOfTable(a.table)], a.table.Name, a.name, text, attrs})
}

func (s *saver) writeHead() {
	var head bytes.Buffer
	for _, a := range slices.SortedFunc(maps.Keys(s.declared), address.compare) {
		typ := uint8(unix.NFT_MSG_NEWCHAIN)
		if a.name == "" {
			typ = unix.NFT_MSG_NEWTABLE
		}
		s.writeLine(&head, typ, a, "", s.declared[a])
	}
	for _, a := range slices.SortedFunc(maps.Keys(s.sets), address.compare) {
		s.writeLine(&head, unix.NFT_MSG_NEWSET, a, "", s.sets[a].Attrs)
		for _, elements := range s.sets[a].Elements {
			s.writeLine(&head, unix.NFT_MSG_NEWSETELEM, a, "", elements)
		}
	}
	s.head = head.Bytes()
}
