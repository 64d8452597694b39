// Package ipset reads ipsets over netlink. It loads no module.
//
// It asks for sets by name and never lists them all: while the kernel lists a
// set it refuses to swap or destroy it, which policy engines do all the time.
package ipset

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// From linux/netfilter/ipset/ip_set.h.
const (
	cmdList, cmdGetByIndex = 7, 15

	// Linux 5.0 brought version 7, which adds each set's index.
	version, oldVersion = 7, 6
	errVersion          = unix.Errno(4097)

	attrVersion, attrName, attrType, attrHeader, attrMembers, attrIndex = 1, 2, 3, 7, 8, 11
)

// Reader reads each set when it is first asked for. It is for one goroutine.
type Reader struct {
	// conn is nil if the module is not loaded, and once the socket has failed.
	conn  *nfnl.Conn
	known map[string]*ruleset.IPSet
	err   error
}

// NewReader returns a Reader for the calling thread's network namespace. It lasts until Close, or until ctx ends.
func NewReader(ctx context.Context) *Reader {
	r := &Reader{known: map[string]*ruleset.IPSet{}}
	// Asking would load the module. It has a parameter, so it is listed here even when built in.
	if _, err := os.Stat("/sys/module/ip_set"); err == nil {
		r.conn, r.err = nfnl.Dial(ctx)
	}
	return r
}

// Close releases the socket. The sets that were read can still be asked for.
func (r *Reader) Close() {
	if r.conn != nil {
		r.conn.Close()
		r.conn = nil
	}
}

// Err returns the first failure. A set that is absent, or that a [ruleset.IPSet] can't express, is none.
func (r *Reader) Err() error { return r.err }

// IPSet returns the set with a name or a [ruleset.IPSetNumber], or nil if that can't be read or expressed.
func (r *Reader) IPSet(name string) *ruleset.IPSet {
	set, asked := r.known[name]
	if asked || r.conn == nil {
		return set
	}
	set, err := r.read(name)
	if err != nil && !errors.Is(err, unix.ENOENT) && r.err == nil {
		r.err = fmt.Errorf("list ipset %s: %w", name, err)
	}
	if _, answered := errors.AsType[nlsock.AnswerError](err); err != nil && !answered {
		r.Close() // it may hold the rest of an answer
	}
	r.known[name] = set
	return set
}

// Read returns those of the named sets that exist and can be expressed, with the members of each list:set. Each
// is there once, under whichever names it was asked for. After an error it still returns what it could read.
func Read(ctx context.Context, names []string) ([]ruleset.IPSet, error) {
	r := NewReader(ctx)
	defer r.Close()
	var sets []ruleset.IPSet
	seen := map[*ruleset.IPSet]bool{nil: true}
	for names = slices.Clip(names); len(names) > 0; names = names[1:] {
		set := r.IPSet(names[0])
		if seen[set] {
			continue
		}
		seen[set] = true
		sets = append(sets, *set)
		for _, m := range set.Members {
			if m.Set != "" {
				names = append(names, m.Set)
			}
		}
	}
	return sets, r.Err()
}

func (r *Reader) read(name string) (*ruleset.IPSet, error) {
	digits, numbered := strings.CutPrefix(name, "#")
	if index, err := strconv.ParseUint(digits, 10, 16); numbered && err == nil {
		return r.byIndex(uint16(index))
	}
	set, err := r.list(name, version)
	if errors.Is(err, errVersion) {
		return r.list(name, oldVersion)
	}
	return set, err
}

func (r *Reader) byIndex(index uint16) (*ruleset.IPSet, error) {
	attrs := nfnl.Attrs{}.Append(attrVersion, []byte{version})
	attrs = attrs.Append(attrIndex|unix.NLA_F_NET_BYTEORDER, binary.BigEndian.AppendUint16(nil, index))
	request := nfnl.Request{Subsystem: unix.NFNL_SUBSYS_IPSET, Type: cmdGetByIndex, Attrs: attrs}
	var name string
	err := r.conn.Get(request, func(m nfnl.Message) error {
		name = string(m.Attrs.Find(attrName).Text())
		return nil
	})
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(name, "#") { // its name would be taken for a number
		return r.list(name, version)
	}
	return r.IPSet(name), nil
}

func (r *Reader) list(name string, version byte) (*ruleset.IPSet, error) {
	request := nfnl.Request{
		Subsystem: unix.NFNL_SUBSYS_IPSET, Type: cmdList,
		Attrs: nfnl.Attrs{}.Append(attrVersion, []byte{version}).AppendString(attrName, name),
	}
	var d decoder
	err := nlsock.Retry(func() error {
		d = decoder{set: &ruleset.IPSet{Name: name}}
		return r.conn.Dump(request, func(m nfnl.Message) error {
			d.add(m.Attrs)
			return nil
		})
	})
	if err != nil || d.inexpressible {
		return nil, err
	}
	return d.set, nil
}
