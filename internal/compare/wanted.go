package compare

import (
	"slices"
	"time"

	"proxyhealth_exporter/internal/inet"
	"proxyhealth_exporter/internal/service"
)

const (
	// maxHistory bounds a frontend's remembered states: a minute of 60 changes a second.
	maxHistory = 4096
	// maxTriggers bounds the latency samples that wait for a stuck kernel.
	maxTriggers = 256
)

// serviceState is one Service's objects in this family, and what they call for.
type serviceState struct {
	name    service.Name
	service *service.Service
	slices  []*service.Slice
	plan    service.Plan
	changed time.Time
	// triggers holds the endpoint changes that are on their way to the kernel, oldest first.
	triggers []trigger
}

type trigger struct{ triggered, arrived time.Time }

// cause is a set of the kinds of API change that a frontend is waiting for.
type cause uint8

const (
	serviceChange cause = 1 << iota
	endpointChange
)

// Apply takes in one change from the API. Each is derived on its own, since
// kube-proxy may write any of the states in between.
func (f *Family) Apply(c service.Change) {
	switch {
	case c.Service != nil:
		f.applyService(c)
	case c.Slice != nil && c.Slice.Family == f.family:
		f.applySlice(c)
	}
}

func (f *Family) state(name service.Name) *serviceState {
	s := f.services[name]
	if s == nil {
		s = &serviceState{name: name}
		f.services[name] = s
	}
	return s
}

func (f *Family) applyService(c service.Change) {
	s := f.state(c.Service.Name)
	had := s.service != nil
	if s.service = c.Service; c.Deleted || !c.Service.ClusterIPs[f.family].IsValid() {
		s.service = nil
	}
	if f.derived && (had || s.service != nil) {
		f.summary.ServiceChanges++
	}
	f.replan(s, c.At, serviceChange)
}

func (f *Family) applySlice(c service.Change) {
	s := f.state(c.Slice.Service)
	old := &service.Slice{}
	if i := slices.IndexFunc(s.slices, func(o *service.Slice) bool { return o.Name == c.Slice.Name }); i >= 0 {
		old = s.slices[i]
		s.slices = slices.Delete(s.slices, i, i+1)
	}
	if !c.Deleted {
		s.slices = append(s.slices, c.Slice)
	}
	if f.derived && (c.Deleted || old.Name == "" || !slices.Equal(old.Endpoints, c.Slice.Endpoints) || !slices.Equal(old.Ports, c.Slice.Ports)) {
		f.summary.EndpointChanges++
	}
	changed := f.replan(s, c.At, endpointChange)
	// A list may show a change long after it was made, and a repeated annotation belongs to an earlier one.
	fresh := !c.Listed && !c.Deleted && !c.Slice.Triggered.IsZero() && !c.Slice.Triggered.Equal(old.Triggered)
	if changed && fresh && len(s.triggers) < maxTriggers {
		s.triggers, f.waiting[s] = append(s.triggers, trigger{c.Slice.Triggered, c.At}), true
	}
}

// rederive makes the whole wanted table again. With remember, the old one counts as an earlier state.
func (f *Family) rederive(now time.Time, remember bool) {
	if f.view == Listed {
		f.derived = true
		at := time.Time{}
		if remember {
			at = now
		} else {
			f.summary.Queued = now
		}
		for _, s := range f.services {
			f.replan(s, at, 0)
		}
	}
	f.touchAll()
}

// replan derives a Service again, and reports whether it calls for other rules.
// at is when it changed, or zero if there was no earlier state.
func (f *Family) replan(s *serviceState, at time.Time, why cause) (changed bool) {
	if s.service == nil && len(s.slices) == 0 {
		delete(f.services, s.name)
	}
	if !f.derived {
		return false
	}
	if why != 0 {
		s.changed = at
	}
	old := s.plan
	s.plan = service.Derive(s.service, s.slices, f.site)
	f.summary.StarvedInternal += s.plan.StarvedInternal - old.StarvedInternal
	f.summary.StarvedExternal += s.plan.StarvedExternal - old.StarvedExternal

	claims := make(map[service.Frontend][]*service.Want, len(s.plan.Claims))
	for _, c := range old.Claims {
		claims[c.Frontend] = nil
		countAddr(f.wantedIPs, c.Frontend.Addr, -1, c.Want.Kind == service.ClusterIP)
	}
	for _, c := range s.plan.Claims {
		claims[c.Frontend] = append(claims[c.Frontend], c.Want)
		countAddr(f.wantedIPs, c.Frontend.Addr, 1, c.Want.Kind == service.ClusterIP)
	}
	for fe, wants := range claims {
		changed = f.claim(f.front(fe), s.name, wants, at, why) || changed
	}
	if changed && !at.IsZero() {
		f.summary.Queued = at
	}
	return changed
}

// claim replaces one Service's wants at a frontend, which others may claim too.
func (f *Family) claim(fr *front, name service.Name, wants []*service.Want, at time.Time, why cause) (changed bool) {
	old := fr.wants
	for _, w := range old {
		if w.Service != name {
			wants = append(wants, w)
		}
	}
	slices.SortStableFunc(wants, func(a, b *service.Want) int { return a.Service.Compare(b.Service) })
	fr.wants = wants
	f.reflow = f.reflow || fr.Protocol == inet.UDP
	if slices.EqualFunc(old, wants, (*service.Want).Equal) {
		return false
	}
	f.dirty[fr] = true
	f.acquit(fr)
	if at.IsZero() {
		return true
	}
	superseded := past{until: at}
	for _, w := range old {
		superseded.wants = append(superseded.wants, w.Slim())
	}
	if len(fr.history) == maxHistory {
		fr.history = fr.history[1:]
	}
	fr.history, f.remembering[fr] = append(fr.history, superseded), true
	fr.causes |= why
	fr.unjudged = min(fr.unjudged+1, len(fr.history))
	return true
}

// sampleLatency reports the endpoint changes that the kernel now holds.
func (f *Family) sampleLatency() {
	for s := range f.waiting {
		var behindSince, written time.Time
		for _, c := range s.plan.Claims {
			fr := f.fronts[c.Frontend]
			if m := fr.mismatch; m != nil && (behindSince.IsZero() || m.Since.Before(behindSince)) {
				behindSince = m.Since
			}
			if fr.written.After(written) {
				written = fr.written
			}
		}
		for len(s.triggers) > 0 && (behindSince.IsZero() || s.triggers[0].arrived.Before(behindSince)) {
			// It is negative if the controller's clock is ahead, or the change was undone before kube-proxy wrote it.
			if took := written.Sub(s.triggers[0].triggered); took >= 0 && f.onProgrammed != nil {
				f.onProgrammed(took)
			}
			s.triggers = s.triggers[1:]
		}
		if len(s.triggers) == 0 {
			s.triggers = nil
			delete(f.waiting, s)
		}
	}
}
