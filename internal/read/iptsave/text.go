package iptsave

import (
	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/show/ruletext"
)

// AddText saves the line of each of the listing's rules, under the Sum that [Listing.Table] gives it.
func (l *Listing) AddText(id ruleset.TableID, to *ruletext.Saved) {
	for name, chain := range l.chains {
		for _, r := range chain.rules {
			to.Put(id, name, xxhash.Sum64String(r.text), "-A "+name+" "+r.text)
		}
	}
}
