// Package nfacct reads netfilter's named accounting objects.
package nfacct

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
	"proxyhealth_exporter/internal/read/source"
)

// From linux/netfilter/nfnetlink_acct.h.
const (
	msgGet = 1 // the next one, GET_CTRZERO, would reset the counters

	attrName    = 1
	attrPackets = 2
	attrBytes   = 3
)

const timeout = 5 * time.Second

// Count is the value of one object.
type Count struct{ Packets, Bytes uint64 }

// Read returns every object by name, and resets none. It returns
// [source.ErrAbsent] on a kernel without nfacct.
func Read() (map[string]Count, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	conn, err := nfnl.Dial(ctx)
	if err != nil {
		return nil, err
	}
	defer conn.Close()

	counts := map[string]Count{}
	err = nlsock.Retry(func() error {
		clear(counts)
		return conn.Dump(nfnl.Request{Subsystem: unix.NFNL_SUBSYS_ACCT, Type: msgGet}, func(m nfnl.Message) error {
			name, count, err := decode(m.Attrs)
			counts[name] = count
			return err
		})
	})
	if errors.Is(err, unix.EINVAL) {
		err = source.ErrAbsent
	}
	if err != nil {
		return nil, fmt.Errorf("read nfacct: %w", err)
	}
	return counts, nil
}

func decode(a nfnl.Attrs) (string, Count, error) {
	name, packets, bytes := a.Find(attrName).Text(), a.Find(attrPackets), a.Find(attrBytes)
	if len(name) == 0 || len(packets) != 8 || len(bytes) != 8 {
		return "", Count{}, nfnl.ErrMalformed
	}
	return string(name), Count{Packets: packets.Uint(), Bytes: bytes.Uint()}, nil
}
