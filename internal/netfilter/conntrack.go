package netfilter

import (
	"net/netip"
	"slices"

	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/node/ruleset"
)

// Entry is conntrack's record of a connection.
type Entry struct {
	// Original is the first packet as it came, and Reply what its answer will look like. NAT changes only Reply.
	Original, Reply Tuple
	// Status holds the bits of [ruleset.FieldStatus].
	Status   uint32
	Zone     uint16
	protocol inet.Protocol
	// mark is out of date while the packet has the entry, since rules change it among the packet's labels.
	mark Bits
	// hadNAT tells, for each side, that the NAT chains have had their one chance.
	hadNAT [2]bool
	// redirected is set by a DNAT. The status shows only one that has changed the address.
	redirected bool
	// masqueradedOn is the interface whose address the client was given, or zero.
	masqueradedOn routing.LinkIndex
}

// state returns the packet's bit of [ruleset.FieldState].
func (p *Packet) state() uint32 {
	switch {
	case p.tracking == invalid:
		return ruleset.StateInvalid
	case p.tracking == untracked:
		return ruleset.StateUntracked
	case p.tracking == tracked && p.Entry.Status&ruleset.StatusSeenReply != 0:
		return ruleset.StateEstablished
	}
	return ruleset.StateNew
}

// track applies a rule that tells conntrack what to do.
func (p *Packet) track(t ruleset.Track) {
	switch {
	case p.tracking != invalid:
	case t.Skip:
		p.tracking = untracked
	case t.Unknown:
		p.tracking = templateWithUnknownZone
	default:
		p.tracking, p.zone = template, t.Zone
	}
}

// findEntry gives a packet its entry, or a new one, as conntrack does.
// See https://github.com/torvalds/linux/blob/v6.1/net/netfilter/nf_conntrack_proto_tcp.c for what is invalid.
func (f *flow) findEntry(strictTCP bool) {
	zone := f.zone
	switch f.zone = 0; {
	case f.tracking == tracked:
		return
	case f.Role == Discovery:
		f.tracking = untracked
		return
	case f.tracking == untracked:
		f.missedEntry = f.missedEntry || f.Tunnel == nil
		return
	}
	handshakes := f.Protocol == inet.TCP || f.Protocol == inet.SCTP
	at := slices.IndexFunc(f.entries, func(e Entry) bool {
		return e.Zone == zone && e.protocol == f.Protocol && (e.Original == f.Tuple || e.Reply == f.Tuple)
	})
	if at < 0 {
		f.missedEntry = f.missedEntry || f.Role != Request && f.Tunnel == nil
		f.tracking, f.Returns, f.connMark = tracked, false, Bits{}
		f.Entry = Entry{Original: f.Tuple, Reply: f.reversed(), Zone: zone, protocol: f.Protocol}
		if handshakes && (f.Role == Reply || f.Role == Ack && (strictTCP || f.Protocol == inet.SCTP)) {
			f.tracking = invalid
		}
		return
	}
	f.Entry = f.entries[at]
	f.tracking, f.Returns, f.connMark = tracked, f.Entry.Original != f.Tuple, f.Entry.mark
	switch {
	case f.Returns:
		f.Entry.Status |= ruleset.StatusSeenReply
	case handshakes && f.Entry.Status&ruleset.StatusSeenReply == 0:
		f.tracking = invalid
	case f.Protocol == inet.TCP:
		f.Entry.Status |= ruleset.StatusAssured
	}
}

// keepEntry stores the packet's entry, as the kernel does at the last hook. Forks share the list, so it is copied.
func (f *flow) keepEntry() {
	if f.tracking != tracked {
		return
	}
	f.Entry.Status |= ruleset.StatusConfirmed
	f.Entry.mark = f.connMark
	f.entries = slices.DeleteFunc(slices.Clone(f.entries), func(e Entry) bool {
		return e.Original == f.Entry.Original && e.Zone == f.Entry.Zone && e.protocol == f.Protocol
	})
	f.entries = append(f.entries, f.Entry)
}

// natSide returns the side of a packet that NAT rewrites in a hook.
func natSide(hook ruleset.Hook) ruleset.Side {
	if hook == ruleset.Prerouting || hook == ruleset.Output {
		return ruleset.Dst
	}
	return ruleset.Src
}

// wantsNAT reports whether the NAT chains of a hook see the packet. They see one packet of a connection, until one
// of them translates it. See nf_nat_inet_fn in https://github.com/torvalds/linux/blob/v6.1/net/netfilter/nf_nat_core.c.
func (f *flow) wantsNAT(hook ruleset.Hook) bool {
	return f.tracking == tracked && f.state() == ruleset.StateNew && !f.Entry.hadNAT[natSide(hook)]
}

// translate records a DNAT in the entry. The zero address is a redirect to the node.
// It reports whether there was an address to use.
func (w *walk) translate(f *flow, hook ruleset.Hook, to netip.AddrPort) bool {
	server := &f.Entry.Reply.Src
	switch {
	case to.Addr().IsValid():
		server.Addr, server.Any = to.Addr(), false
	case hook == ruleset.Output:
		server.Addr = inet.PerFamily[netip.Addr]{inet.Localhost(), netip.IPv6Loopback()}[w.family]
	default:
		server.Addr = w.firstAddress(f.In)
		if !server.Addr.IsValid() && f.In.Link != nil && !w.question.RulesOnly && !w.state.SettingsUnknown {
			return false
		}
	}
	if to.Port() != 0 {
		server.Ports = Ports{to.Port(), to.Port()}
	}
	f.Entry.hadNAT[ruleset.Dst], f.Entry.redirected = true, true
	if *server != f.Entry.Original.Dst {
		f.Entry.Status |= ruleset.StatusDNAT
	}
	f.translated = f.translated || f.Role == Request && f.Tunnel == nil
	return true
}

// firstAddress returns the address to which a redirect sends what arrives by an interface, or zero.
// See https://github.com/torvalds/linux/blob/v6.6/net/netfilter/nf_nat_redirect.c.
func (r *router) firstAddress(in Interface) netip.Addr {
	for _, a := range r.state.Addresses {
		if in.Link != nil && a.Link == in.Link.Index && !a.Tentative {
			return a.Prefix.Addr()
		}
	}
	return netip.Addr{}
}

// masquerade records a source NAT in the entry. It reports whether there was an address to use.
func (w *walk) masquerade(f *flow, to ruleset.SNAT) bool {
	client := &f.Entry.Reply.Dst
	switch {
	case to.From.Addr().IsValid(): // a range gives one of its addresses, by a hash
		client.Addr, client.Any = to.From.Addr(), false
	case w.question.RulesOnly: // which address it would be is no matter of the rules
	case f.Out.Link != nil:
		f.Entry.masqueradedOn = f.Out.Link.Index
		hop := routing.Hop{Link: f.Out.Link.Index, Gateway: f.way.Hop.Gateway}
		client.Addr, client.Any = w.state.SourceFor(hop, f.Dst.Addr, routing.ScopeGlobal), false
		if !client.Addr.IsValid() && !w.state.SettingsUnknown {
			return false
		}
	default:
		client.Addr, client.Any = netip.Addr{}, false
	}
	ports := Ports{to.From.Port(), to.To.Port()}
	switch {
	case ports.From == 0 && to.Random:
		client.Ports, client.repicked = Ports{1024, 65535}, f.Role != Request
	case ports.From != 0 && (to.Random || client.Ports.From < ports.From || client.Ports.To > ports.To):
		client.Ports, client.repicked = ports, f.Role != Request && ports.From != ports.To
	}
	f.Entry.hadNAT[ruleset.Src] = true
	if *client != f.Entry.Original.Src {
		f.Entry.Status |= ruleset.StatusSNAT
	}
	f.masqueraded = f.masqueraded || f.Role == Request && f.Tunnel == nil
	return true
}

// changesExit reports whether a masqueraded connection now leaves by another interface, for which the kernel ends it.
// See nf_nat_oif_changed in https://github.com/torvalds/linux/blob/v6.1/include/net/netfilter/nf_nat.h.
func (f *flow) changesExit() bool {
	was := f.Entry.masqueradedOn
	return f.tracking == tracked && !f.Returns && was != 0 && f.Out.Link != nil && f.Out.Link.Index != was
}

// applyNAT rewrites one side of a packet as its entry says.
func (f *flow) applyNAT(side ruleset.Side) {
	if f.tracking != tracked {
		return
	}
	e := &f.Entry
	e.hadNAT[side] = e.hadNAT[side] || !f.Returns
	switch {
	case side == ruleset.Dst && !f.Returns && e.Status&ruleset.StatusDNAT != 0:
		f.Dst = e.Reply.Src
	case side == ruleset.Src && !f.Returns && e.Status&ruleset.StatusSNAT != 0:
		f.Src = e.Reply.Dst
	case side == ruleset.Dst && f.Returns && e.Status&ruleset.StatusSNAT != 0:
		f.Dst = e.Original.Src
	case side == ruleset.Src && f.Returns && e.Status&ruleset.StatusDNAT != 0:
		f.Src = e.Original.Dst
	}
}
