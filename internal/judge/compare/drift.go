package compare

import (
	"slices"
	"time"

	"proxyhealth_exporter/internal/judge/service"
)

const (
	// driftGrace is how long the exporter's watch gets to explain a change to the rules.
	driftGrace     = 2 * time.Second
	maxUnconfirmed = 32
)

// drift counts the times that correct rules went wrong with no API change.
//
// kube-proxy may simply have heard of a change before the exporter did. So an event
// counts only once the exporter's view is confirmed, and still holds no such change.
type drift struct {
	// events holds those that are not yet confirmed, oldest first.
	events []*driftEvent
	count  uint64
}

// driftEvent is one act that broke the rules. It may have taken several commits.
type driftEvent struct {
	at time.Time
	// confirmed is set from the start when no API change could explain the event, as with a removed hook.
	confirmed bool
	// frontends holds those that no API change has explained so far.
	frontends map[*frontend]bool
	// changes enter the history if the event is confirmed.
	changes []Change
}

// current returns the last event while it is young and unrepaired, and otherwise a new one.
func (d *drift) current(now time.Time) *driftEvent {
	if n := len(d.events); n > 0 {
		last := d.events[n-1]
		repaired := slices.ContainsFunc(last.changes, func(c Change) bool { return c.Effect == Repaired })
		if n == maxUnconfirmed || now.Sub(last.at) < driftGrace && !repaired {
			return last
		}
	}
	e := &driftEvent{at: now, frontends: map[*frontend]bool{}}
	d.events = append(d.events, e)
	return e
}

// explained clears a frontend whose change the API accounts for.
func (d *drift) explained(fr *frontend) {
	for _, e := range d.events {
		delete(e.frontends, fr)
	}
}

// settle counts the events that are confirmed, and drops those that were explained.
// It returns the changes of the former.
func (d *drift) settle(p *pass) (confirmed []Change) {
	d.events = slices.DeleteFunc(d.events, func(e *driftEvent) bool {
		if c := p.Confirmed; c != nil && !c.At.Before(e.at) {
			for fr := range e.frontends {
				e.confirmed = e.confirmed || fr.owner.Service == c.Service
			}
		}
		if e.confirmed && p.At.Sub(e.at) >= driftGrace {
			d.count++
			confirmed = append(confirmed, e.changes...)
			return true
		}
		return !e.confirmed && len(e.frontends) == 0
	})
	return confirmed
}

// unconfirmed returns a Service whose view must be confirmed for the oldest event to count, or nil.
func (d *drift) unconfirmed(now time.Time) (name *service.Name) {
	if len(d.events) == 0 || now.Sub(d.events[0].at) < driftGrace {
		return nil
	}
	for fr := range d.events[0].frontends {
		// A known name is cheaper to confirm, and the choice must not depend on the map's order.
		if s := fr.owner.Service; name == nil || s.Compare(*name) > 0 {
			name = &s
		}
	}
	return name
}
