package legacy

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/coreos/go-iptables/iptables"
	"golang.org/x/sys/unix"
)

// lister runs iptables, one child at a time.
type lister struct {
	lockDir string
	// turn is held while a child lives, and guards the fields below.
	turn     chan struct{}
	lockFile string
	clients  map[string]*iptables.IPTables
}

func newLister(lockDir string) *lister {
	return &lister{lockDir: lockDir, turn: make(chan struct{}, 1), clients: map[string]*iptables.IPTables{}}
}

// acquire waits for the turn. A hung child gives it up at its own deadline,
// unless it can't be killed, so there is a limit.
func (l *lister) acquire(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	select {
	case l.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("an earlier iptables process has not ended: %w", ctx.Err())
	}
}

func (l *lister) release() { <-l.turn }

// close removes the lock file, unless a child may still be about to use it.
func (l *lister) close() {
	select {
	case l.turn <- struct{}{}:
		if l.lockFile != "" {
			_ = os.Remove(l.lockFile)
		}
	case <-time.After(time.Second):
	}
}

func (l *lister) client(program string) (*iptables.IPTables, error) {
	if c := l.clients[program]; c != nil {
		return c, nil
	}
	if l.lockFile == "" {
		f, err := os.CreateTemp(l.lockDir, "proxyhealth-xtables-*.lock")
		if err != nil {
			return nil, fmt.Errorf("make a private xtables lock (see --iptables.lock-dir): %w", err)
		}
		_ = f.Close()
		// go-iptables gives its children this process's environment, and no other.
		if err := os.Setenv("XTABLES_LOCKFILE", f.Name()); err != nil {
			return nil, err
		}
		l.lockFile = f.Name()
	}
	c, err := iptables.New(iptables.Path(program), iptables.Timeout(1))
	if err != nil {
		return nil, err
	}
	if major, minor, patch := c.GetIptablesVersion(); major*1_000_000+minor*1000+patch < 1_008_006 {
		return nil, fmt.Errorf("version %d.%d.%d would take the host's xtables lock; install 1.8.6 or newer",
			major, minor, patch)
	}
	l.clients[program] = c
	return c, nil
}

// list returns the lines of "iptables -S" for a table whose blob has the given
// size. It takes over the turn, and keeps it for as long as the child lives.
//
// go-iptables has no deadline and buffers all output, so the call runs on a
// thread of its own, whose children can be found and killed.
func (l *lister) list(ctx context.Context, a abi, table string, size int) ([]string, error) {
	type result struct {
		lines []string
		err   error
	}
	thread, done := make(chan int, 1), make(chan result, 1)
	go func() {
		defer l.release()
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		thread <- unix.Gettid()
		var r result
		var c *iptables.IPTables
		if c, r.err = l.client(a.program); r.err == nil {
			r.lines, r.err = c.List(table, a.flag)
		}
		done <- r
	}()

	// A rule's text is shorter than its entry, and a megabyte takes well under a second.
	limit, timeout := 4*size+1<<20, 5*time.Second+time.Duration(size>>20)*time.Second
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no answer within %v", timeout))
	defer cancel()
	tick := time.NewTicker(20 * time.Millisecond)
	defer tick.Stop()
	task := fmt.Sprintf("/proc/self/task/%d", <-thread)
	for {
		var err error
		select {
		case r := <-done:
			return r.lines, r.err
		case <-ctx.Done():
			err = context.Cause(ctx)
		case <-tick.C:
			if written(descendants(task)) <= limit {
				continue
			}
			err = fmt.Errorf("more than %d bytes of output", limit)
		}
		for _, pid := range descendants(task) {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
		return nil, err
	}
}

// descendants returns the processes that a thread started, and theirs.
func descendants(task string) []int {
	text, _ := os.ReadFile(task + "/children")
	var pids []int
	for field := range strings.FieldsSeq(string(text)) {
		if pid, err := strconv.Atoi(field); err == nil && pid > 0 {
			pids = append(append(pids, pid), descendants(fmt.Sprintf("/proc/%d/task/%d", pid, pid))...)
		}
	}
	return pids
}

// written returns how many bytes some processes have written, where the kernel keeps count.
func written(pids []int) (total int) {
	for _, pid := range pids {
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/io", pid))
		var read, wrote int
		if _, err := fmt.Sscanf(string(text), "rchar: %d\nwchar: %d", &read, &wrote); err == nil {
			total += wrote
		}
	}
	return total
}
