package compare

import "time"

// maxWaiting bounds, for each Service, the samples that wait for a stuck kernel.
const maxWaiting = 256

// latency measures how long endpoint changes take to reach the kernel.
type latency struct {
	// waiting holds the changes that are on their way, oldest first.
	waiting map[*serviceState][]timedChange
}

// timedChange has the time at which a controller made a change, and that at which the exporter heard of it.
type timedChange struct{ triggered, arrived time.Time }

func (l *latency) start(s *serviceState, triggered, arrived time.Time) {
	if l.waiting == nil {
		l.waiting = map[*serviceState][]timedChange{}
	}
	if len(l.waiting[s]) < maxWaiting {
		l.waiting[s] = append(l.waiting[s], timedChange{triggered, arrived})
	}
}

// finished returns how long each change took that the kernel now holds.
func (l *latency) finished(all *frontends) (samples []time.Duration) {
	for s, changes := range l.waiting {
		var behindSince, written time.Time
		for _, claim := range s.plan.Claims {
			fr := all.all[claim.Frontend]
			if fr.wrong() && (behindSince.IsZero() || fr.mismatch.began.Before(behindSince)) {
				behindSince = fr.mismatch.began
			}
			written = later(written, fr.written)
		}
		for len(changes) > 0 && (behindSince.IsZero() || changes[0].arrived.Before(behindSince)) {
			// It is negative if the controller's clock is ahead, or the change was undone before kube-proxy wrote it.
			if took := written.Sub(changes[0].triggered); took >= 0 {
				samples = append(samples, took)
			}
			changes = changes[1:]
		}
		if l.waiting[s] = changes; len(changes) == 0 {
			delete(l.waiting, s)
		}
	}
	return samples
}
