package trace

import (
	"net/netip"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/ruleset"
)

// maxRange bounds the destinations that a DNAT to a range is taken to have.
const maxRange = 256

// translate ends a part of a packet's share with a DNAT.
func (w *walker) translate(f *frame, p packet, to netip.AddrPort, part float64) sequel {
	p.Dst, p.translated, p.share = to.Addr(), byDNAT, p.share*part
	if !p.Dst.IsValid() {
		p.Dst = w.site.NodeAddr
	}
	if to.Port() != 0 {
		p.Port = to.Port()
	}
	return w.end(f, &p, service.Forward)
}

// spread follows a DNAT to a range. The kernel picks the address by a hash of the client's, and keeps a
// port that is in range: see get_unique_tuple in
// https://github.com/torvalds/linux/blob/v6.1/net/netfilter/nf_nat_core.c.
func (w *walker) spread(f *frame, r ruleset.DNATRange, p *packet) sequel {
	first, last := int(r.From.Port()), int(r.To.Port())
	if first <= int(p.Port) && int(p.Port) <= last {
		first, last = 0, 0
	}
	var all []netip.AddrPort
	for addr := r.From.Addr(); len(all) < maxRange; addr = addr.Next() {
		for port := first; port <= max(first, last) && len(all) < maxRange; port++ {
			all = append(all, netip.AddrPortFrom(addr, uint16(port)))
		}
		if !addr.Less(r.To.Addr()) {
			break
		}
	}
	for _, to := range all {
		w.translate(f, *p, to, 1/float64(len(all)))
	}
	return sequel{}
}

func (w *walker) balance(f *frame, b *ruleset.Balance, p *packet) sequel {
	if len(b.Servers) == 0 {
		return w.end(f, p, service.Reject)
	}
	total := 0.0
	for _, weight := range b.Weights {
		total += float64(weight)
	}
	for i, server := range b.Servers {
		part := 1 / float64(len(b.Servers))
		if total > 0 && i < len(b.Weights) {
			part = float64(b.Weights[i]) / total
		}
		w.translate(f, *p, server, part)
		last := &w.branches[len(w.branches)-1]
		last.balance, last.translated = b, byIPVS
	}
	return sequel{}
}
