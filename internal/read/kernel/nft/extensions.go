package nft

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
)

// Extension is an x_tables match or target. Its payload is the same under legacy iptables as under iptables-nft.
type Extension struct {
	Name     []byte
	Revision uint8
	Payload  []byte
}

// ExtensionDecoder lends this package's knowledge of extensions to the reader of legacy
// iptables. It builds one rule at a time, from Begin to End. The zero value is ready to use.
type ExtensionDecoder struct {
	d     decoder
	attrs nfnl.Attrs
}

// Begin starts a rule.
func (x *ExtensionDecoder) Begin(f inet.Family, sum uint64) {
	x.d.family, x.d.familyKnown, x.d.comment = f, true, nil
	x.d.rule, x.attrs = ruleset.Rule{Sum: sum, Terms: x.d.rule.Terms[:0]}, x.attrs[:0]
}

// Add adds a term, unless it is nil.
func (x *ExtensionDecoder) Add(t ruleset.Term) { x.d.add(t) }

// Act sets the action.
func (x *ExtensionDecoder) Act(a ruleset.Action) { x.d.act(a) }

// Match adds a match.
func (x *ExtensionDecoder) Match(e Extension) { x.d.match(x.wrap(e)) }

// Target adds a target.
func (x *ExtensionDecoder) Target(e Extension) { x.d.target(x.wrap(e)) }

// End returns the rule, which holds on to no extension's memory.
func (x *ExtensionDecoder) End() ruleset.Rule { return x.d.pool.Finish(x.d.rule, string(x.d.comment)) }

// wrap encodes an extension as nf_tables does. The result lasts until the next rule.
func (x *ExtensionDecoder) wrap(e Extension) nfnl.Attrs {
	start := len(x.attrs)
	x.attrs = x.attrs.Append(unix.NFTA_MATCH_NAME, e.Name).
		Append(unix.NFTA_MATCH_REV, binary.BigEndian.AppendUint32(nil, uint32(e.Revision))).
		Append(unix.NFTA_MATCH_INFO, e.Payload)
	return x.attrs[start:]
}
