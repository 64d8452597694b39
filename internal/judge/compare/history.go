package compare

import (
	"slices"
	"time"
	"unsafe"

	"proxyhealth_exporter/internal/judge/service"
)

// maxHistorySize bounds, in bytes, all that one family remembers of earlier states.
// It holds 2,500 changes to slices of 100 endpoints.
const maxHistorySize = 16 << 20

// history is the recent states of every Service, oldest first. It is what tells a
// kernel that is a few steps behind from one that holds something never asked for.
//
// A state is kept as the API objects that it was derived from, which it mostly
// shares with its neighbours. So its size does not depend on the number of frontends.
type history struct {
	states []*pastState
	size   int
}

// pastState is what a Service called for until some time. It is not changed once remembered.
type pastState struct {
	objects
	site  *service.Site
	until time.Time

	owner *serviceState
	// left holds the frontends that the next state no longer has.
	left []*frontend
	// size is roughly the memory that only this state keeps alive.
	size int
}

func (p *pastState) plan() service.Plan { return service.Derive(p.service, p.slices, *p.site) }

func sizeOfSlice(s *service.Slice) int {
	return int(unsafe.Sizeof(*s)) + len(s.Endpoints)*int(unsafe.Sizeof(service.Endpoint{})) +
		len(s.Ports)*int(unsafe.Sizeof(service.Port{})) + len(s.Pods)
}

func sizeOfService(s *service.Service) int {
	if s == nil {
		return 0
	}
	const entrySize = 32 // a port, an address or a range
	return int(unsafe.Sizeof(*s)) + entrySize*(len(s.Ports)+len(s.ExternalIPs)+len(s.Ingress)+len(s.SourceRanges))
}

// noteChange records that a frontend changed at the end of this state.
func (p *pastState) noteChange(fr *frontend, name service.Name, stillWanted bool, why cause) {
	if fr.unjudged++; fr.unjudged == 1 {
		fr.firstUnjudged = p.until
	}
	fr.changed, fr.causes = p.until, fr.causes|why
	if !stillWanted {
		const frontendSize = 1 << 10 // with its row in the tracer
		p.left, p.size = append(p.left, fr), p.size+frontendSize
		fr.former = append(fr.former, name)
	}
}

func (w *wanted) remember(s *serviceState, state *pastState) {
	h := &w.history
	state.owner = s
	state.size += int(unsafe.Sizeof(*state)) + len(state.slices)*int(unsafe.Sizeof(state))
	s.past, h.states, h.size = append(s.past, state), append(h.states, state), h.size+state.size
	for h.size > maxHistorySize {
		h.states[0].owner.forgotten = h.states[0].until
		w.dropOldest()
	}
}

// forget drops the states that ended before a time.
func (w *wanted) forget(before time.Time) {
	for h := &w.history; len(h.states) > 0 && h.states[0].until.Before(before); {
		w.dropOldest()
	}
}

func (w *wanted) dropOldest() {
	h := &w.history
	state := h.states[0]
	s := state.owner
	h.states, s.past, h.size = withoutFirst(h.states), withoutFirst(s.past), h.size-state.size
	for _, fr := range state.left {
		i := slices.Index(fr.former, s.name)
		fr.former = slices.Delete(fr.former, i, i+1)
		w.kernel.release(fr)
	}
	w.releaseIfGone(s)
}

func withoutFirst(states []*pastState) []*pastState {
	if states[0] = nil; len(states) == 1 {
		return nil
	}
	return states[1:]
}

// searchHistory finds, for each frontend that differs, when the API last called for what the kernel has.
func (w *wanted) searchHistory(findings []*finding) {
	byService := map[*serviceState][]*finding{}
	for _, f := range findings {
		if !f.rewritten && f.unjudged <= 1 {
			// Any new past state is the one that was judged last time, which saves deriving it again.
			if f.unjudged == 1 && (f.old == nil || f.old.Agrees()) {
				f.held = period{until: f.changed}
			}
			continue
		}
		for _, name := range f.claimants() {
			if s := w.services[name]; s != nil {
				byService[s], f.forgotten = append(byService[s], f), later(f.forgotten, s.forgotten)
			}
		}
	}
	for s, open := range byService {
		w.searchService(s, open)
	}
}

// claimants returns the Services that want the frontend, or lately did.
func (fr *frontend) claimants() []service.Name {
	names := slices.Clone(fr.former)
	for _, w := range fr.wants {
		names = append(names, w.Service)
	}
	slices.SortFunc(names, service.Name.Compare)
	return slices.Compact(names)
}

// searchService derives a Service's states again, newest first, for as long as some finding needs them.
func (w *wanted) searchService(s *serviceState, open []*finding) {
	for i, state := range slices.Backward(s.past) {
		open = slices.DeleteFunc(open, func(f *finding) bool {
			comparedBefore := !f.rewritten && state.until.Before(f.firstUnjudged)
			return comparedBefore || !state.until.After(f.held.until)
		})
		if len(open) == 0 {
			return
		}
		claims, satisfied := claimsOf(state.plan()), shared(service.Satisfied, w.kernel.site)
		for _, f := range open {
			q := f.question
			if q.Wants = withOthers(claims[f.Frontend], s.name, f.wants); !satisfied(q) {
				continue
			}
			if f.held = (period{from: state.until, until: state.until}); i > 0 {
				f.held.from = s.past[i-1].until
			}
		}
	}
}
