package legacy

import (
	"slices"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
)

// NewOnDemand returns an OnDemand for the calling thread's network namespace. It copies a table
// when a chain of it is first asked for, and answers from that copy ever after.
func NewOnDemand() ruleset.OnDemand { return dataplane.IPTablesOnDemand(openTable) }

func openTable(id ruleset.TableID) dataplane.ChainDecoder {
	if id.Engine != ruleset.XTables {
		return nil
	}
	var l layout
	divide := func(b blob) error {
		b.data = slices.Clone(b.data)
		if _, _, err := b.digest(); err != nil {
			return err
		}
		return l.divide(&b, nil)
	}
	if err := ifExists(id, func(c *conn) error { return c.withBlob(id.Name, divide) }); err != nil {
		return nil
	}
	chains := l.byName()
	return func(name string) *ruleset.Chain {
		if c, ok := chains.Find(name); ok {
			return dataplane.DecodeChain(id, c)
		}
		return nil
	}
}
