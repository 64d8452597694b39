package legacy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/iptsave"
	"proxyhealth_exporter/internal/show/ruletext"
)

// Text is a [ruletext.Source] for legacy iptables. Listing one chain costs as much as listing its table, so it keeps
// each table that it has listed: make a new one for each batch of questions, and use it from one goroutine.
type Text struct {
	poller *Poller
	listed map[ruleset.TableID]*listed
}

// listed is a table's text, and its rules just before and just after that was printed.
type listed struct {
	listing       *iptsave.Listing
	before, after sums
}

// sums holds the Sum of each rule, in order, by its chain and the hash of its comment.
type sums map[group][]uint64

type group struct {
	chain   string
	comment uint64
}

// Text returns a Text that uses the Poller's private lock. It works while Run does.
func (p *Poller) Text() *Text { return &Text{poller: p, listed: map[ruleset.TableID]*listed{}} }

// Chain returns the lines that iptables prints for a chain.
//
// A line is paired with a rule by its place among those with the same comment, if these stayed the
// same during the listing. Its place in the chain would not do: kube-proxy shuffles the Services at each sync.
func (t *Text) Chain(ctx context.Context, table ruleset.TableID, chain string) (ruletext.Chain, error) {
	l := t.listed[table]
	if l == nil {
		var err error
		if l, err = t.list(ctx, table); err != nil {
			return nil, fmt.Errorf("list table %s with %s: %w", table.Name, abiOf(table.Family).program, err)
		}
		t.listed[table] = l
	}
	found := ruletext.Chain{}
	for comment, lines := range l.listing.LinesByComment(chain) {
		g := group{chain, xxhash.Sum64String(comment)}
		if len(lines) == len(l.before[g]) && slices.Equal(l.before[g], l.after[g]) {
			for i, sum := range l.before[g] {
				found[sum] = lines[i]
			}
		}
	}
	return found, nil
}

func (t *Text) list(ctx context.Context, table ruleset.TableID) (l *listed, err error) {
	l = &listed{}
	if l.before, err = t.poller.sums(table); err != nil {
		return nil, err
	}
	lines, err := t.poller.Listing(ctx, table)
	if err != nil {
		return nil, err
	}
	if l.after, err = t.poller.sums(table); err != nil {
		return nil, err
	}
	l.listing, err = iptsave.ParseListing(lines)
	return l, err
}

// ifExists calls use unless a table is absent, since naming it would then create it.
func ifExists(table ruleset.TableID, use func(*conn) error) error {
	c := &conn{abi: abiOf(table.Family)}
	defer c.close()
	if names, err := c.tables(); err != nil || !slices.Contains(names, table.Name) {
		return err
	}
	return use(c)
}

func (p *Poller) sums(table ruleset.TableID) (sums, error) {
	p.large.Lock()
	defer p.large.Unlock()
	all := sums{}
	return all, ifExists(table, func(c *conn) error { return c.withBlob(table.Name, all.add) })
}

func (s sums) add(b blob) error {
	if _, _, err := b.digest(); err != nil {
		return err
	}
	var l layout
	if err := l.divide(&b, nil); err != nil {
		return err
	}
	for _, c := range l.chains {
		for i := range c.Len() {
			e, _ := c.rule(i)
			g := group{c.name, xxhash.Sum64(e.textOf("comment"))}
			s[g] = append(s[g], c.Sum(i))
		}
	}
	return nil
}

// Listing returns the lines of "iptables -S" for a table, or none if it doesn't exist. It works while Run does.
func (p *Poller) Listing(ctx context.Context, table ruleset.TableID) (lines []string, _ error) {
	err := ifExists(table, func(c *conn) error {
		size, err := c.extent(table.Name)
		if err != nil {
			return err
		}
		if err := p.lister.acquire(ctx); err != nil {
			return err
		}
		lines, err = p.lister.list(ctx, c.abi, table.Name, int(size.Bytes))
		// Every table has a built-in chain.
		if err == nil && (len(lines) == 0 || !strings.HasPrefix(lines[0], "-P ")) {
			return errors.New("the output is not a table's listing")
		}
		return err
	})
	return lines, err
}
