package nfacct

import (
	"maps"
	"net"
	"testing"

	"proxyhealth_exporter/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

func TestRead(t *testing.T) {
	n := lab.NewNamespace(t)
	expect := func(want map[string]Count) {
		t.Helper()
		var got map[string]Count
		err := n.Do(func() (err error) {
			got, err = Read()
			return err
		})
		if err != nil || !maps.Equal(got, want) {
			t.Fatalf("got %v (%v), want %v", got, err, want)
		}
	}
	expect(nil)

	n.Run(t, "nfacct", "add", "idle")
	n.Run(t, "nfacct", "add", "discard")
	n.Run(t, "iptables-nft", "-A", "INPUT", "-p", "udp", "--dport", "9", "-m", "nfacct", "--nfacct-name", "discard", "-j", "DROP")
	conn, err := n.DialContext(t.Context(), "udp", net.JoinHostPort("127.0.0.1", "9"))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	for range 3 {
		if _, err := conn.Write(make([]byte, 72)); err != nil {
			t.Fatal(err)
		}
	}
	for range 2 { // the first read resets nothing
		expect(map[string]Count{"idle": {}, "discard": {Packets: 3, Bytes: 300}})
	}
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte("\x06\x00\x01\x00a\x00\x00\x00" + "\x0c\x00\x02\x00\x00\x00\x00\x00\x00\x00\x00\x03" + "\x0c\x00\x03\x00\x00\x00\x00\x00\x00\x00\x01\x2c"))
	f.Add([]byte("\x06\x00\x01\x00a\x00\x00\x00\x0c\x00\x02\x00"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if name, _, err := decode(data); err == nil && (name == "" || len(data) < 29) {
			t.Errorf("%d bytes gave the object %q", len(data), name)
		}
	})
}
