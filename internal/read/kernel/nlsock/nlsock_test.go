package nlsock

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

func datagram(t testing.TB, typ netlink.HeaderType, data ...byte) []byte {
	header := netlink.Header{Length: uint32(unix.NLMSG_HDRLEN + len(data)), Type: typ, Flags: netlink.Multi}
	b, err := netlink.Message{Header: header, Data: data}.MarshalBinary()
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestADumpThatEndsInAnErrorFails(t *testing.T) {
	var a answer
	if err := a.deliver(datagram(t, netlink.Done, 0xff, 0xff, 0xff, 0xff), nil); !errors.Is(err, unix.EPERM) {
		t.Errorf("got %v, want EPERM", err)
	}
}

func TestTheClosingMessageAloneCanMarkADumpAsInterrupted(t *testing.T) {
	done := datagram(t, netlink.Done, 0, 0, 0, 0)
	done[6] |= unix.NLM_F_DUMP_INTR
	var a answer
	if err := a.deliver(done, nil); err != nil || a != (answer{interrupted: true}) {
		t.Errorf("got %+v, %v", a, err)
	}
}

func TestADumpThatAChangeInterruptsIsMadeAgain(t *testing.T) {
	const addresses = 1000 // several datagrams
	n := lab.NewNamespace(t)
	var script strings.Builder
	for i := range addresses {
		fmt.Fprintf(&script, "address add 10.0.%d.%d/32 dev lo\n", i/250, i%250)
	}
	n.Pipe(t, script.String(), "ip", "-batch", "-")
	var conn *Conn
	if err := n.Do(func() (err error) { conn, err = Dial(t.Context(), unix.NETLINK_ROUTE); return err }); err != nil {
		t.Fatal(err)
	}
	defer conn.Close()

	var dumps, seen int
	request := make([]byte, unix.SizeofIfAddrmsg)
	request[0] = unix.AF_INET
	err := Retry(func() error {
		dumps, seen = dumps+1, 0
		return conn.Dump(unix.RTM_GETADDR, request, func(Message) error {
			if seen++; dumps == 1 && seen == 1 {
				n.Run(t, "ip", "address", "del", "10.0.0.0/32", "dev", "lo")
			}
			return nil
		})
	})
	// 127.0.0.1 makes up for the deleted address.
	if err != nil || dumps != 2 || seen != addresses {
		t.Errorf("%d dumps ended with %d addresses and %v; want 2 and %d", dumps, seen, err, addresses)
	}
}

func FuzzDeliver(f *testing.F) {
	f.Add(datagram(f, 0x0a06, append([]byte{2, 0, 0, 0}, Attrs{}.AppendString(1, "nat")...)...))
	f.Fuzz(func(t *testing.T, b []byte) {
		total := 0
		_ = new(answer).deliver(b, func(m Message) error {
			for _, payload := range m.AttrsAfter(4).All() {
				total += attrHeader + len(payload)
			}
			return nil
		})
		if total > len(b) {
			t.Errorf("%d bytes of attributes from a datagram of %d", total, len(b))
		}
	})
}
