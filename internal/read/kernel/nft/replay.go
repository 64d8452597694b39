package nft

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/show/ruletext"
)

// maxSavedLine leaves room for the text of a rule whose map has 100,000 endpoints.
const maxSavedLine = 16 << 20

var errOutOfOrder = errors.New("the lines are out of order")

// Replayed is a saved ruleset, decoded. It is a [ruletext.Source].
type Replayed struct {
	Tables []*ruleset.Table
	// OnDemand has the chains and the sets' elements that Tables lacks.
	OnDemand ruleset.OnDemand
	// text holds each rule's words by its handle, which is unique in its table.
	text map[ruleset.TableID]map[uint64]string
	// taken counts the calls of TakeChains.
	taken uint64
}

// TakeChains adds some chains of another ruleset's only table to the table of that name, which must be there.
// They replace any of the same names.
func (r *Replayed) TakeChains(from *Replayed, names []string) {
	id := from.Tables[0].ID
	if r.text[id] == nil {
		r.text[id] = map[uint64]string{}
	}
	// The other table counted its handles from 1 too.
	r.taken++
	offset := r.taken << 32
	var chains []*ruleset.Chain
	for _, name := range names {
		c := *from.Tables[0].Chains.Get(name)
		handles := c.Handles.Rules()
		for i, handle := range handles {
			handles[i], r.text[id][handle+offset] = handle+offset, from.text[id][handle]
		}
		c.Handles = ruleset.NewHandles(c.Handles.Chain()+offset, handles)
		chains = append(chains, &c)
	}
	i := slices.IndexFunc(r.Tables, func(t *ruleset.Table) bool { return t.ID == id })
	r.Tables[i] = r.Tables[i].With(chains...)
}

// Chain returns the words that were saved with a chain's rules.
func (r *Replayed) Chain(_ context.Context, table ruleset.TableID, chain string) (ruletext.Chain, error) {
	var c *ruleset.Chain
	if i := slices.IndexFunc(r.Tables, func(t *ruleset.Table) bool { return t.ID == table }); i >= 0 {
		c = r.Tables[i].Chains.Get(chain)
	}
	if c == nil {
		c = r.OnDemand.Chain(table, chain)
	}
	lines := ruletext.Chain{}
	if c != nil {
		for i, handle := range c.Handles.Rules() {
			lines[c.Rules[i].Sum] = r.text[table][handle]
		}
	}
	return lines, nil
}

// Replay decodes what [Saved] wrote. It puts the saved messages in the kernel's place, so
// the tables are those that the mirror would hold. It needs no privileges.
func Replay(in io.Reader) (*Replayed, error) {
	r := &replayer{
		text:  map[ruleset.TableID]map[uint64]string{},
		state: state{tables: map[ruleset.TableID]*table{}, tally: &tally{}},
		types: invert(savedTypes()), families: invert(savedFamilies()),
		content: map[address][]nfnl.Attrs{}, released: map[address]bool{}, declared: map[address]nfnl.Attrs{},
	}
	lines := bufio.NewScanner(in)
	lines.Buffer(nil, maxSavedLine)
	for number := 1; lines.Scan(); number++ {
		// A failed read ends in half a line, which is not the cause.
		if err := r.add(lines.Bytes()); err != nil && lines.Err() == nil {
			return nil, fmt.Errorf("line %d: %w", number, err)
		}
	}
	if err := lines.Err(); err != nil {
		return nil, err
	}
	for _, t := range r.tables {
		for len(t.unread) > 0 {
			if err := (lane{r, r}).read(t, time.Now().Add(time.Hour)); err != nil {
				return nil, err
			}
			t.seal()
		}
	}
	return &Replayed{Tables: r.freeze(), OnDemand: newOnDemand(r.rest()), text: r.text}, nil
}

// rest returns the messages of what the tables don't hold.
func (r *replayer) rest() savedStore {
	rest := savedStore{map[address]nfnl.Attrs{}, map[address][]nfnl.Attrs{}}
	for a, attrs := range r.declared {
		if t := r.tables[a.table]; t != nil && (a.isSet || t.chains.Get(a.name) == nil) {
			rest.declared[a], rest.contents[a] = attrs, r.content[a]
		}
	}
	return rest
}

func invert(words map[uint8]string) map[string]uint8 {
	numbers := map[string]uint8{}
	for number, word := range words {
		numbers[word] = number
	}
	return numbers
}

type replayer struct {
	state
	text            map[ruleset.TableID]map[uint64]string
	types, families map[string]uint8
	// declared holds the message of each chain and set.
	declared map[address]nfnl.Attrs
	// content holds each chain's rules and each set's elements, until they are asked for.
	content map[address][]nfnl.Attrs
	// chain is the one whose rules are arriving. Its name is empty before the first rule.
	chain address
	// released holds the chains that were decoded as they arrived.
	released map[address]bool
}

func (r *replayer) add(text []byte) error {
	var line savedLine
	if err := json.Unmarshal(text, &line); err != nil {
		return err
	}
	typ, known := r.types[line.Type]
	m := nfnl.Message{Type: typ, Family: r.families[line.Family], Attrs: line.Netlink}
	a, ok := addressOf(m)
	switch {
	case !known:
		return fmt.Errorf("the type %.40q is unknown", line.Type)
	case !ok || !m.Attrs.Valid() || a.table.Name == "" || (a.name == "") != (typ == unix.NFT_MSG_NEWTABLE):
		return nfnl.ErrMalformed
	case typ != unix.NFT_MSG_NEWRULE && r.chain.name != "", r.released[a]:
		return errOutOfOrder
	case typ == unix.NFT_MSG_NEWRULE:
		return r.addRule(a, m.Attrs, line.Text)
	case typ == unix.NFT_MSG_NEWSETELEM:
		r.content[a] = append(r.content[a], m.Attrs)
		return nil
	case typ != unix.NFT_MSG_NEWTABLE:
		r.declared[a] = m.Attrs
	}
	return r.apply(m, false)
}

func (r *replayer) addRule(a address, attrs nfnl.Attrs, text string) error {
	if a != r.chain {
		if err := r.release(r.chain); err != nil {
			return err
		}
		r.chain = a
	}
	if r.text[a.table] == nil {
		r.text[a.table] = map[uint64]string{}
	}
	r.text[a.table][splitRule(attrs).handle] = text
	r.content[a] = append(r.content[a], attrs)
	return nil
}

// release decodes the chain of a Service as soon as it is whole, since those are most of the bytes.
func (r *replayer) release(a address) error {
	t := r.tables[a.table]
	if t == nil || !t.unread[a.object] || dataplane.RoleOf(a.table, a.name) != dataplane.PerService {
		return nil
	}
	delete(t.unread, a.object)
	err := lane{r, r}.readChain(t, a.name)
	t.seal()
	delete(r.content, a)
	delete(r.declared, a)
	r.released[a] = true
	return err
}

// Dump answers as the kernel did.
func (r *replayer) Dump(q nfnl.Request, fn func(nfnl.Message) error) error {
	a, _ := addressOf(nfnl.Message{Type: q.Type, Family: q.Family, Attrs: q.Attrs})
	if r.released[a] {
		return errOutOfOrder
	}
	for _, attrs := range r.content[a] {
		if err := fn(nfnl.Message{Family: q.Family, Attrs: attrs}); err != nil {
			return err
		}
	}
	return nil
}
