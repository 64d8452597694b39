package nftext_test

import (
	"bytes"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/show/nftext"
)

// seed adds the rules in a namespace, one for each length, each with the first set that it looks up.
func seed(f *testing.F, n *lab.Namespace) {
	var conn *nfnl.Conn
	if err := n.Do(func() (err error) { conn, err = nfnl.Dial(f.Context()); return err }); err != nil {
		f.Fatal(err)
	}
	defer conn.Close()
	request := func(typ, family uint8, attrs nfnl.Attrs) nfnl.Request {
		return nfnl.Request{Subsystem: unix.NFNL_SUBSYS_NFTABLES, Type: typ, Family: family, Attrs: attrs}
	}
	rules := map[int]nfnl.Message{}
	if err := conn.Dump(request(unix.NFT_MSG_GETRULE, unix.NFPROTO_UNSPEC, nil), func(m nfnl.Message) error {
		m.Attrs = bytes.Clone(m.Attrs)
		rules[len(m.Attrs)] = m
		return nil
	}); err != nil {
		f.Fatal(err)
	}
	for _, m := range rules {
		var set, elements []byte
		rule := nftext.Rule{Family: m.Family, Attrs: m.Attrs, Set: func(name string) *nftext.Set {
			table := string(m.Attrs.Find(unix.NFTA_RULE_TABLE).Text())
			filter := nfnl.Attrs{}.AppendString(unix.NFTA_SET_TABLE, table).AppendString(unix.NFTA_SET_NAME, name)
			keep := func(b *[]byte) func(nfnl.Message) error {
				return func(m nfnl.Message) error {
					if *b == nil {
						*b = bytes.Clone(m.Attrs)
					}
					return nil
				}
			}
			_ = conn.Get(request(unix.NFT_MSG_GETSET, m.Family, filter), keep(&set))
			_ = conn.Dump(request(unix.NFT_MSG_GETSETELEM, m.Family, filter), keep(&elements))
			return nil
		}}
		nftext.NFT(rule)
		f.Add(m.Family, []byte(m.Attrs), set, elements)
	}
}

// FuzzRule checks that no rule causes a panic, and that one which is only partly worded gives its handle.
func FuzzRule(f *testing.F) {
	seed(f, loadNFT(f))
	for _, family := range inet.Families() {
		seed(f, loadIPTables(f, family))
	}
	f.Fuzz(func(t *testing.T, family uint8, attrs, set, elements []byte) {
		rule := nftext.Rule{Family: family, Attrs: attrs, Set: func(string) *nftext.Set {
			return &nftext.Set{Attrs: set, Elements: []nfnl.Attrs{elements}}
		}}
		const admission = ", not decoded]"
		quoted := bytes.Contains(attrs, []byte(admission)) || bytes.Contains(elements, []byte(admission))
		saved, _ := nftext.IPTables(rule)
		for _, text := range []string{nftext.NFT(rule), saved} {
			if !quoted && strings.Contains(text, admission) && !strings.Contains(text, "# handle ") {
				t.Errorf("no handle in %q", text)
			}
		}
	})
}
