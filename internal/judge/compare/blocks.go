package compare

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/service"
)

// timedBlock is one frontend's block, and how long it has lasted.
type timedBlock struct {
	service.Block
	since     time.Time
	changedBy *Change
}

// Block is something on the node, other than kube-proxy's rules, that has stopped every connection
// of an origin to some frontends for longer than stale-after.
type Block struct {
	service.Block
	Frontends int
	// Services holds the owners of those.
	Services map[service.Name]bool
	// Example is the first of the frontends, and Owner is whose that is.
	Example service.Frontend
	Owner   service.Owner
	// Endpoints is where its connections from the node are sent.
	Endpoints []netip.AddrPort
	Since     time.Time
	// ChangedBy is the edit of the rules that caused it, or nil.
	ChangedBy *Change
}

// Blockage is all that the host does to a family's frontends.
type Blockage struct {
	// Blocks has the one that stops most frontends first.
	Blocks []Block
	// BlockedFrontends counts the frontends that each cause stops for some origin.
	BlockedFrontends map[service.Cause]int
	// YoungBlocks is set while some block has not lasted long enough to count.
	YoungBlocks bool
}

// blocks follows the frontends whose traffic, or some of it, the node stops although kube-proxy's rules are right.
type blocks struct {
	blocked map[*frontend]bool
	// unreachable holds those that have, or may come to have, endpoints that can't be reached.
	unreachable map[*frontend]unreachable
}

func newBlocks() blocks {
	return blocks{blocked: map[*frontend]bool{}, unreachable: map[*frontend]unreachable{}}
}

func (bs *blocks) forget(fr *frontend) {
	delete(bs.blocked, fr)
	delete(bs.unreachable, fr)
}

// update takes in a frontend's blocks. steady is set when the API has not changed the frontend.
func (bs *blocks) update(fr *frontend, steady bool, p *pass) {
	old := fr.blocks
	if canBeBlocked(fr, p) {
		blocks, stopped := sortBlocks(fr, p.site)
		fr.blocks = withAges(blocks, old, p.At)
		bs.updateUnreachable(fr, stopped, p)
	} else {
		fr.blocks = nil
		delete(bs.unreachable, fr)
	}
	setMember(bs.blocked, fr, len(fr.blocks) > 0)

	// A frontend that is wrong has no connection to block, so that is no change to the firewall.
	if !steady || p.restarted || !p.rulesMoved || fr.wrong() || fr.counted.wrong {
		return
	}
	switch was, is := firewalled(old), firewalled(fr.blocks); {
	case was == nil && is != nil:
		p.edits.blocked = append(p.edits.blocked, fr)
	case was != nil && is == nil:
		p.edits.unblocked = append(p.edits.unblocked, fr)
		p.edits.ended(was.since, was.Rule)
	}
}

// withAges dates blocks. A rule's position shifts as others come and go, so the age follows the cause.
func withAges(blocks []service.Block, old []timedBlock, now time.Time) (all []timedBlock) {
	for _, b := range blocks {
		timed := timedBlock{Block: b, since: now}
		i := slices.IndexFunc(old, func(o timedBlock) bool { return o.Cause == b.Cause && o.Origin == b.Origin })
		if i >= 0 {
			timed.since, timed.changedBy = old[i].since, old[i].changedBy
		}
		all = append(all, timed)
	}
	return all
}

// canBeBlocked leaves out a frontend that no client is meant to use. It also leaves out one that
// has lost its masquerading, since the firewall's accept depends on the same mark.
func canBeBlocked(fr *frontend, p *pass) bool {
	used := p.view == NoAPI || slices.ContainsFunc(fr.wants, func(w *service.Want) bool { return !w.Unreachable })
	return used && !p.exempt(fr) && (!fr.wrong() || fr.mismatch.Reason != service.Masquerade)
}

func firewalled(blocks []timedBlock) *timedBlock {
	if i := slices.IndexFunc(blocks, func(b timedBlock) bool { return b.Cause == service.CauseFirewall }); i >= 0 {
		return &blocks[i]
	}
	return nil
}

// list joins the frontends that one rule or setting stops.
func (bs *blocks) list(p *pass, asOf time.Time) (all Blockage) {
	if len(bs.blocked) == 0 {
		return all
	}
	all.BlockedFrontends = map[service.Cause]int{}
	joined := map[service.Block]*Block{}
	for fr := range bs.blocked {
		var causes []service.Cause
		for _, b := range fr.blocks {
			if p.Saved == nil && asOf.Sub(b.since) <= p.StaleAfter {
				all.YoungBlocks = true
				continue
			}
			j := joined[b.Block]
			if j == nil {
				j = &Block{Block: b.Block, Services: map[service.Name]bool{}, Example: fr.Frontend, Since: b.since}
				joined[b.Block] = j
			}
			j.Services[fr.owner.Service] = true
			if fr.Compare(j.Example) <= 0 {
				j.Example, j.Owner, j.Endpoints = fr.Frontend, fr.owner, fr.actual.Node.Endpoints
			}
			j.Frontends, j.Since, j.ChangedBy = j.Frontends+1, earlier(j.Since, b.since), cmp.Or(j.ChangedBy, b.changedBy)
			if !slices.Contains(causes, b.Cause) {
				causes = append(causes, b.Cause)
				all.BlockedFrontends[b.Cause]++
			}
		}
	}
	for _, j := range joined {
		all.Blocks = append(all.Blocks, *j)
	}
	slices.SortFunc(all.Blocks, func(a, b Block) int {
		return cmp.Or(cmp.Compare(b.Frontends, a.Frontends), cmp.Compare(a.Cause, b.Cause), cmp.Compare(a.Origin, b.Origin),
			a.Example.Compare(b.Example))
	})
	return all
}
