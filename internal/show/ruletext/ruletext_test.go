package ruletext

import (
	"context"
	"errors"
	"testing"

	"proxyhealth_exporter/internal/node/ruleset"
)

type failing struct{ calls int }

func (f *failing) Chain(context.Context, ruleset.TableID, string) (Chain, error) {
	f.calls++
	return nil, errors.New("no answer")
}

func TestBookNeverGuesses(t *testing.T) {
	native, legacy := ruleset.TableID{Name: "filter"}, ruleset.TableID{Engine: ruleset.XTables, Name: "filter"}
	saved, broken := &Saved{}, &failing{}
	saved.Put(native, "forward", 7, "drop")
	book := NewBook(ByEngine{NFTables: saved, XTables: broken})
	for want, ref := range map[string]ruleset.RuleRef{
		"drop":          {Table: native, Chain: "forward", Position: 9, Sum: 7},
		"policy drop;":  {Table: native, Chain: "forward"},
		":FORWARD DROP": {Table: legacy, Chain: "FORWARD"},

		"[rule 1, handle 4, which was changed or removed before its text was read]": {
			Table: native, Chain: "forward", Position: 1, Handle: 4, Sum: 8,
		},
		"[rule 1, whose text can't be read: no answer]": {Table: legacy, Chain: "INPUT", Position: 1},
		"[rule 2, whose text can't be read: no answer]": {Table: legacy, Chain: "INPUT", Position: 2},
	} {
		if got := book.Text(t.Context(), ref); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	if broken.calls != 1 {
		t.Errorf("a chain was asked for %d times", broken.calls)
	}
}
