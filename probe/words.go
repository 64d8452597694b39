package probe

import (
	"context"
	"time"

	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/ruletext"
)

// wordsTimeout bounds how long a new finding holds up the loop. A rule that isn't read in time is named by its position.
const wordsTimeout = 2 * time.Second

// ruleWords looks up each blamed rule once, for as long as it stays blamed.
type ruleWords struct{ known map[ruleset.RuleRef]string }

func (w *ruleWords) of(ctx context.Context, n node, rules []ruleset.RuleRef) map[ruleset.RuleRef]string {
	if len(rules) == 0 {
		w.known = nil
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, wordsTimeout)
	defer cancel()
	var book *ruletext.Book
	words := make(map[ruleset.RuleRef]string, len(rules))
	for _, ref := range rules {
		text, ok := w.known[ref]
		if !ok {
			if book == nil {
				source, done := n.Text(ctx)
				defer done()
				book = ruletext.NewBook(source)
			}
			text = book.Text(ctx, ref)
		}
		words[ref] = text
	}
	w.known = words
	return words
}
