package compare

import (
	"time"

	"proxyhealth_exporter/internal/judge/service"
)

// frontend is one frontend, as wanted and as found in the kernel.
type frontend struct {
	service.Frontend
	// owner is the last known, so that a deleted Service keeps its name.
	owner service.Owner
	wants []*service.Want
	// former lists the Services that lately wanted the frontend, and no longer do.
	former []service.Name

	// changed is when the API last changed what is wanted. unjudged counts such
	// changes since the last pass, of which the first came at firstUnjudged.
	changed, firstUnjudged time.Time
	unjudged               int32
	// causes holds the kinds of change that have yet to reach the kernel.
	causes cause
	// dirty is set while the frontend waits to be judged.
	dirty bool

	// actual is the row as last judged, and written is when it came to be.
	actual  *service.Actual
	written time.Time
	// caughtUp is when the kernel last showed, by a write, that it had the frontend's latest state.
	caughtUp time.Time

	// mismatch is that of the backend in use, and shadow that of a leftover ruleset.
	mismatch, shadow *Mismatch
	blocks           []timedBlock
	counted          counts
}

// wrong reports whether the backend in use has the frontend wrong at this moment.
func (fr *frontend) wrong() bool { return fr.mismatch != nil && !fr.mismatch.Agrees() }

// frontends holds every frontend that either side has, or lately had.
type frontends struct {
	all map[service.Frontend]*frontend
	// dirty holds those to judge in the next pass, and mismatched those with a mismatch.
	dirty      []*frontend
	mismatched map[*frontend]bool
	blocks     blocks
	totals     totals
	// relist is set when the summary's list of mismatches is out of date.
	relist bool
}

func newFrontends() *frontends {
	return &frontends{
		all: map[service.Frontend]*frontend{}, mismatched: map[*frontend]bool{},
		blocks: newBlocks(), totals: newTotals(),
	}
}

func (f *frontends) get(fe service.Frontend) *frontend {
	fr := f.all[fe]
	if fr == nil {
		fr = &frontend{Frontend: fe}
		f.all[fe] = fr
	}
	return fr
}

func (f *frontends) touch(fe service.Frontend) { f.mark(f.get(fe)) }

// mark has a frontend judged in the next pass.
func (f *frontends) mark(fr *frontend) {
	if !fr.dirty {
		fr.dirty, f.dirty = true, append(f.dirty, fr)
	}
}

func (f *frontends) touchAll() {
	for _, fr := range f.all {
		f.mark(fr)
	}
}

// setMismatches replaces a frontend's mismatches, either of which may be nil.
func (f *frontends) setMismatches(fr *frontend, mismatch, shadow *Mismatch) {
	if mismatch != fr.mismatch || shadow != fr.shadow {
		fr.mismatch, fr.shadow, f.relist = mismatch, shadow, true
		setMember(f.mismatched, fr, mismatch != nil || shadow != nil)
	}
}

func setMember[K comparable](set map[K]bool, key K, member bool) {
	if member {
		set[key] = true
	} else {
		delete(set, key)
	}
}

// endAgreements drops the mismatches whose frontends have been right for long enough.
func (f *frontends) endAgreements(p *pass) {
	for fr := range f.mismatched {
		f.setMismatches(fr, fr.mismatch.unlessOver(p), fr.shadow.unlessOver(p))
		if fr.mismatch == nil && fr.shadow == nil {
			f.mark(fr) // so that the next pass can release it
		}
	}
}

// lowest returns the lowest frontend that passes a test, so that a message about it is steady. There must be one.
func (f *frontends) lowest(test func(counts) bool) (first *frontend) {
	for _, fr := range f.all {
		if test(fr.counted) && (first == nil || fr.Compare(first.Frontend) < 0) {
			first = fr
		}
	}
	return first
}
