package compare

import (
	"net/netip"
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
)

// wanted is the API's side of a comparison.
type wanted struct {
	family inet.Family
	// kernel gives the site. The others are told of what changes.
	kernel    *kernel
	frontends *frontends
	ports     *healthPorts
	drift     *drift

	// seen is the state of the API that services reflects.
	seen     service.Cluster
	services map[service.Name]*serviceState
	// clusterIPs counts the service ports at each ClusterIP.
	clusterIPs map[netip.Addr]int
	// derived is set once the first lists are in, and have been turned into wants.
	derived bool
	// rangeChanged is set when a ClusterIP has come or gone.
	rangeChanged bool
	history      history
	latency      latency
	udp          udpFrontends
	Activity
}

// Activity is what the API has been doing.
type Activity struct {
	// Queued is when the API last changed what the rules should be.
	Queued                          time.Time
	ServiceChanges, EndpointChanges uint64
	// Services counts those that have the family.
	Services int
	// NoLocalInternal and NoLocalExternal count the ports with that policy Local that have no endpoint here.
	NoLocalInternal, NoLocalExternal int
}

// objects is one Service and its slices of this family. service is nil if it has no rules here.
type objects struct {
	service *service.Service
	slices  []*service.Slice
}

// serviceState is one Service, and what it calls for.
type serviceState struct {
	name service.Name
	objects
	// both has the slices of the other family too.
	both *service.Objects
	plan service.Plan
	// changed is when the API last changed any of its objects.
	changed time.Time
	// past holds its earlier states, oldest first, and forgotten is the end of the last one dropped early.
	past      []*pastState
	forgotten time.Time
}

// cause is a set of the kinds of API change that a frontend is waiting for.
type cause uint8

const (
	serviceChange cause = 1 << iota
	endpointChange
)

// catchUp derives each change on its own, since kube-proxy may write any of the states in between.
func (w *wanted) catchUp(now service.Cluster) {
	if !w.derived {
		return // the first comparison starts from the objects as they are then
	}
	for change, after := range now.ChangesSince(w.seen) {
		if after != nil {
			w.apply(change, after)
		}
	}
	w.seen = now
}

// store replaces a Service's objects. It returns its state, and what that held of this family before.
func (w *wanted) store(o *service.Objects) (s *serviceState, old objects) {
	s = w.services[o.Name]
	if s == nil {
		s = &serviceState{name: o.Name}
		w.services[o.Name] = s
	}
	old = s.objects
	s.both, s.objects = o, objects{slices: o.Slices[w.family]}
	if o.Service != nil && o.Service.ClusterIPs[w.family].IsValid() {
		s.service = o.Service
		w.Services++
	}
	if old.service != nil {
		w.Services--
	}
	return s, old
}

// releaseIfGone drops a Service of which nothing is left to remember.
func (w *wanted) releaseIfGone(s *serviceState) {
	if s.service == nil && len(s.slices) == 0 && len(s.past) == 0 {
		delete(w.services, s.name)
	}
}

func (w *wanted) apply(change service.Change, after *service.Objects) {
	s, old := w.store(after)
	before := &pastState{objects: old, site: w.kernel.sharedSite, until: change.At}
	switch {
	case change.Service != nil:
		if old.service != nil || s.service != nil {
			w.ServiceChanges++
		}
		before.size = sizeOfService(old.service)
		w.derive(s, before, serviceChange)
	case change.Slice.Family == w.family:
		w.applySlice(change, s, before)
	default:
		w.ports.want(s, before)
	}
	w.releaseIfGone(s)
}

func (w *wanted) applySlice(change service.Change, s *serviceState, before *pastState) {
	slice, old := change.Slice, &service.Slice{}
	if i := slices.IndexFunc(before.slices, func(o *service.Slice) bool { return o.Name == slice.Name }); i >= 0 {
		old = before.slices[i]
	}
	before.size = sizeOfSlice(old)
	same := !change.Deleted && old.Name != "" &&
		slices.Equal(old.Endpoints, slice.Endpoints) && slices.Equal(old.Ports, slice.Ports)
	if !same {
		w.EndpointChanges++
	}
	// A list may show a change long after it was made, and a repeated annotation belongs to an earlier one.
	timed := !change.Listed && !change.Deleted && !slice.Triggered.IsZero() && !slice.Triggered.Equal(old.Triggered)
	if w.derive(s, before, endpointChange) && timed {
		w.latency.start(s, slice.Triggered, change.At)
	}
}

// deriveAll works out every Service again. oldSite is nil unless what was wanted so far counts as an earlier state.
func (w *wanted) deriveAll(p *pass, oldSite *service.Site) {
	if p.view == Listed {
		if !w.derived {
			w.derived, w.Queued, oldSite = true, p.At, nil
			w.seen = p.API.Cluster
			for _, o := range p.API.AllObjects() {
				w.store(o)
			}
		}
		for _, s := range w.services {
			var before *pastState
			if oldSite != nil {
				before = &pastState{objects: s.objects, site: oldSite, until: p.At}
			}
			w.derive(s, before, 0)
			w.releaseIfGone(s)
		}
	}
	w.frontends.touchAll()
}

// derive works out a Service again, and reports whether it calls for other rules.
// before is the state that it leaves, or nil if there was none.
func (w *wanted) derive(s *serviceState, before *pastState, why cause) (changed bool) {
	if why != 0 {
		s.changed = before.until
	}
	old := s.plan
	s.plan = service.Derive(s.service, s.slices, w.kernel.site)
	w.NoLocalInternal += s.plan.NoLocalInternal - old.NoLocalInternal
	w.NoLocalExternal += s.plan.NoLocalExternal - old.NoLocalExternal
	w.ports.want(s, before)

	w.rangeChanged = w.rangeChanged || why != endpointChange
	claims := claimsOf(s.plan)
	for _, claim := range old.Claims {
		if claims[claim.Frontend] == nil {
			claims[claim.Frontend] = nil
		}
		countAddr(w.clusterIPs, claim.Frontend.Addr, -1, claim.Want.Kind == service.ClusterIP)
	}
	for _, claim := range s.plan.Claims {
		countAddr(w.clusterIPs, claim.Frontend.Addr, 1, claim.Want.Kind == service.ClusterIP)
	}
	for fe, wants := range claims {
		fr := w.frontends.get(fe)
		if !w.claim(fr, s.name, wants) {
			continue
		}
		if changed = true; before != nil {
			before.noteChange(fr, s.name, len(wants) > 0, why)
		}
	}
	if changed && before != nil {
		w.Queued = before.until
		w.remember(s, before)
	}
	return changed
}

// claimsOf returns a plan's wants by frontend. Frontends with the same want share one list.
func claimsOf(plan service.Plan) map[service.Frontend][]*service.Want {
	claims := make(map[service.Frontend][]*service.Want, len(plan.Claims))
	var shared []*service.Want
	for _, claim := range plan.Claims {
		if shared == nil || shared[0] != claim.Want {
			shared = []*service.Want{claim.Want}
		}
		if earlier, ok := claims[claim.Frontend]; ok {
			claims[claim.Frontend] = slices.Concat(earlier, shared)
		} else {
			claims[claim.Frontend] = shared
		}
	}
	return claims
}

// withOthers joins one Service's wants at a frontend with those of the other Services in all.
func withOthers(wants []*service.Want, name service.Name, all []*service.Want) []*service.Want {
	for _, w := range all {
		if w.Service != name {
			wants = append(slices.Clip(wants), w)
		}
	}
	slices.SortStableFunc(wants, func(a, b *service.Want) int { return a.Service.Compare(b.Service) })
	return wants
}

// claim replaces one Service's wants at a frontend, and reports whether that calls for other rules.
func (w *wanted) claim(fr *frontend, name service.Name, wants []*service.Want) (changed bool) {
	old := fr.wants
	fr.wants = withOthers(wants, name, old)
	if fr.Protocol == inet.UDP {
		w.udp.update(fr)
	}
	if slices.EqualFunc(old, fr.wants, (*service.Want).Equal) {
		return false
	}
	w.frontends.mark(fr)
	w.drift.explained(fr)
	return true
}

// lastTriggered dates a mismatch that was there from the start, by its slices' annotations.
// Those say only when endpoints last changed, so it returns zero unless the API lists some that the kernel lacks.
func (w *wanted) lastTriggered(m *Mismatch) (at time.Time) {
	if s := w.services[m.Service]; s != nil && (m.Reason == service.MissingEndpoint || m.Reason == service.MissingService) {
		for _, slice := range s.slices {
			at = later(at, slice.Triggered)
		}
	}
	return at
}
