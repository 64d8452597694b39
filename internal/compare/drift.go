package compare

import (
	"slices"
	"time"

	"proxyhealth_exporter/internal/service"
)

const (
	// driftGrace is how long the exporter's watch gets to explain a change to the rules.
	driftGrace  = 2 * time.Second
	maxSuspects = 32
)

// Suspect is a moment at which correct rules went wrong with no API change.
// kube-proxy may only have heard from the API first, so it counts as drift once
// the exporter's view is shown to be current and still has no such change.
type Suspect struct {
	at time.Time
	// certain is set when the ruleset's structure was damaged, which no API change explains.
	certain bool
	fronts  map[*front]bool
}

func (f *Family) suspect(p *pass) *Suspect {
	if p.suspect == nil {
		p.suspect = &Suspect{at: p.Now, fronts: map[*front]bool{}}
		f.suspects = append(f.suspects, p.suspect)
	}
	return p.suspect
}

// ongoing returns the last suspect while it is young and unrepaired, since one act can take several commits.
func (f *Family) ongoing(now time.Time) *Suspect {
	n := len(f.suspects)
	if n == 0 {
		return nil
	}
	last := f.suspects[n-1]
	if n == maxSuspects {
		return last
	}
	if now.Sub(last.at) < driftGrace {
		for fr := range last.fronts {
			if fr.mismatch != nil {
				return last
			}
		}
	}
	return nil
}

// inFlight reports whether kube-proxy may still be working through a change to
// the frontend's Service. Even one that came to nothing can lead it through
// states that the exporter never derived: it commits its tables one by one, and
// may hear of a Service and its slices in another order.
func (f *Family) inFlight(fr *front, p *pass) bool {
	var changed time.Time
	if n := len(fr.history); n > 0 {
		changed = fr.history[n-1].until
	}
	if s := f.services[fr.owner.Service]; s != nil && s.changed.After(changed) {
		changed = s.changed
	}
	return changed.After(fr.caughtUp) && p.Now.Sub(changed) <= p.StaleAfter
}

func (f *Family) accuse(fr *front, p *pass) {
	s := f.suspect(p)
	s.fronts[fr], s.certain = true, s.certain || f.view == NoAPI
}

// acquit clears a frontend whose change the API has explained.
func (f *Family) acquit(fr *front) {
	for _, s := range f.suspects {
		delete(s.fronts, fr)
	}
}

// NextSuspect counts the drift that needs no confirmation. It returns the oldest
// suspect that does, or nil, and a Service of which the view must be shown current.
func (f *Family) NextSuspect(now time.Time) (*Suspect, service.Name) {
	f.suspects = slices.DeleteFunc(f.suspects, func(s *Suspect) bool {
		if s.certain && now.Sub(s.at) >= driftGrace {
			f.summary.DriftEvents++
			return true
		}
		return !s.certain && len(s.fronts) == 0
	})
	for _, s := range f.suspects {
		if now.Sub(s.at) < driftGrace {
			break
		}
		for fr := range s.fronts {
			return s, fr.owner.Service
		}
	}
	return nil, service.Name{}
}

// Convict counts a suspect as drift if it still stands, now that the view of its Service was shown current.
func (f *Family) Convict(s *Suspect, name service.Name) {
	for fr := range s.fronts {
		s.certain = s.certain || fr.owner.Service == name
	}
}
