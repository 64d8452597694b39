package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
)

// memorySample is how often children are looked for. One that lives for less may be missed.
const memorySample = 20 * time.Millisecond

// WatchMemory samples the process until it ends. peak returns the most bytes that it and its children have had resident.
func (p *Process) WatchMemory() (peak func() int) {
	var most atomic.Int64
	pid, done := p.PID(), p.Done()
	go func() {
		for tick := time.Tick(memorySample); ; {
			own := readStatus(pid)
			together := own.rss
			for _, child := range children(pid) {
				// Until it executes its program, a child shows its parent's memory.
				if s := readStatus(child); s.name != own.name {
					together += s.rss
				}
			}
			most.Store(max(most.Load(), int64(own.peakRSS), int64(together)))
			select {
			case <-done:
				return
			case <-tick:
			}
		}
	}()
	return func() int { return max(int(most.Load()), readStatus(pid).peakRSS) }
}

// HasChildren reports whether the process is running another program.
func (p *Process) HasChildren() bool { return len(children(p.PID())) > 0 }

func children(pid int) (pids []int) {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	for _, list := range lists {
		text, _ := os.ReadFile(list) // The thread may have ended.
		for field := range strings.FieldsSeq(string(text)) {
			if child, err := strconv.Atoi(field); err == nil {
				pids = append(pids, child)
			}
		}
	}
	return pids
}

// status is part of /proc/pid/status, with sizes in bytes. It is zero for a process that has ended.
type status struct {
	name         string
	rss, peakRSS int
}

func readStatus(pid int) (s status) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	for line := range strings.Lines(string(text)) {
		key, value, _ := strings.Cut(line, ":")
		value = strings.TrimSpace(value)
		switch kib, _ := strconv.Atoi(strings.TrimSuffix(value, " kB")); key {
		case "Name":
			s.name = value
		case "VmRSS":
			s.rss = kib << 10
		case "VmHWM":
			s.peakRSS = kib << 10
		}
	}
	return s
}
