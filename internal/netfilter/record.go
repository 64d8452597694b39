package netfilter

const (
	// maxWork bounds one evaluation to a fraction of a second. A Service of 5,000 endpoints takes a twentieth of it.
	maxWork = 5_000_000
	// maxSteps bounds its memory to about 50 MiB.
	maxSteps = 400_000
)

// record is a Result in the making.
type record struct {
	Result
	done <-chan struct{}
	// forks and draws count the guesses and the random choices so far.
	forks, draws int32
	// ended is set once the question has all that it wants, and spent once no more work may be done.
	ended, spent bool
	// Work is compared with mostWork when it reaches nextCheck.
	nextCheck, mostWork int
}

func (r *record) begin(done <-chan struct{}, mostWork int) {
	*r = record{Result: Result{Steps: append(r.Steps[:0], Step{}), Fates: r.Fates[:0]}, done: done, mostWork: mostWork}
}

// spend counts some work, and reports whether it may be done.
func (r *record) spend(work int) bool {
	if r.Work += work; r.Work >= r.nextCheck {
		r.checkLimits()
	}
	return !r.spent
}

func (r *record) checkLimits() {
	const checkEvery = 10_000
	r.nextCheck = r.Work + checkEvery
	select {
	case <-r.done:
		r.spent = true
	default:
		r.spent = r.Work > r.mostWork || len(r.Steps) > maxSteps
	}
}

// path is how a fork got to where it is. Forks that differ in nothing else are joined.
type path struct {
	last    StepIndex
	guesses int32
	share   float64
	// lot stands for the random choices made. The lots of a choice's ways add up to the lot before it, as their
	// shares do. The ways of a guess keep both. So forks with one lot are the same connections, and others aren't.
	lot uint64
}

// note adds a step to a path, and returns it to be filled in. The pointer lasts until the next step.
func (r *record) note(p *path) *Step {
	r.Steps = append(r.Steps, Step{Before: p.last, Share: p.share})
	p.last = StepIndex(len(r.Steps) - 1)
	return &r.Steps[p.last]
}

// newFork returns the number for the ways of one guess.
func (r *record) newFork() int32 {
	r.forks++
	r.Forked = true
	return r.forks
}

// draw splits a part of its share off a path. choice tells this way apart from the others that the path can take.
func (r *record) draw(from *path, part float64, choice uint64) path {
	r.draws++
	taken := *from
	taken.share *= part
	taken.lot = (from.lot ^ choice) * 0x9e3779b97f4a7c15
	taken.lot ^= taken.lot >> 31
	from.share -= taken.share
	from.lot -= taken.lot
	return taken
}

// join makes one path of two.
func (r *record) join(into *path, other path) {
	if other.guesses < into.guesses {
		*into, other = other, *into
	}
	if into.lot != other.lot {
		into.share += other.share
		into.lot += other.lot
	}
	if other.last != into.last {
		r.note(into).joined = other.last
	}
}

// joinWindow is how far back a fork is compared with others. Those that meet again are made close together,
// and a Service's thousands of endpoints must not each be compared with all the rest.
const joinWindow = 16
