package service

import (
	"net/netip"
	"testing"
)

// In nftables mode, Services on one address each may win a different map. Here one gives the firewall and the other
// the endpoints, so whoever that firewall lets in reaches them.
func TestSharedFrontendMixesItsClaims(t *testing.T) {
	addr := netip.MustParseAddr
	shared, allowed := addr("203.0.113.1"), netip.MustParsePrefix("192.0.2.0/24")
	site := siteOf(34, ModeNFTables)
	site.NodeAddr = addr("192.0.2.10")
	claim := func(from string, balancers ...netip.Addr) *Want {
		s := plainService()
		s.SourceRanges = []netip.Prefix{allowed}
		for _, a := range balancers {
			s.Ingress = append(s.Ingress, Ingress{Addr: a})
		}
		return Derive(s, endpoints(from), site).Claims[1].Want
	}
	firewall, winner := claim("", shared, addr("203.0.113.2")), claim("1", shared)

	to := winner.Outside[0].Endpoints
	sent := &Outcome{Verdicts: Forward, Endpoints: to, Sum: SumOf(to), Handled: true, Masqueraded: true}
	dropped := &Outcome{Verdicts: Drop, Handled: true}
	for source, right := range map[string]bool{"203.0.113.1": true, "203.0.113.2": true, "203.0.113.3": false} {
		spans := []Span{
			{netip.IPv4Unspecified(), dropped}, {allowed.Addr(), sent}, {addr("192.0.3.0"), dropped},
			{addr(source), sent}, {addr(source).Next(), dropped},
		}
		q := Question{Wants: []*Want{firewall, winner}, Actual: &Actual{Outside: spans, Pod: spans, Node: sent}}
		if d := Compare(q, site); (d.Reason == "") != right {
			t.Errorf("letting %s in gave %q", source, d.Reason)
		}
	}
}
