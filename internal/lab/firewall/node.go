package firewall

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/lab"
)

// Node is a bare node that holds one [Setup] at a time. Making a node takes as long as loading dozens of them.
type Node struct {
	*lab.Cluster
	Layout
	loaded Setup
	// settings holds the former value of each setting that was changed.
	settings [][2]string
	// netlink is a socket for conntrack.
	netlink int
	// devices has the interfaces' counters, and tunnelled holds the tunnel's as they were last.
	devices   *os.File
	tunnelled string
}

// tracking keeps conntrack on, as kube-proxy's rules do. The kernel runs it only while some rule needs it.
const tracking = "table inet tracking { chain unused { ct state new; }; }"

// NewNode returns a node with no firewall.
func NewNode(t lab.TB, layout Layout) *Node {
	t.Helper()
	n := &Node{Cluster: lab.NewBareNode(t, layout.Routed, Ports()...), Layout: layout}
	n.Pipe(t, tracking, "nft", "-f", "-")
	err := n.Do(func() (err error) {
		if n.devices, err = os.Open("/proc/thread-self/net/dev"); err != nil {
			return err
		}
		n.netlink, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
		return err
	})
	if err != nil {
		t.Fatalf("%v", err)
	}
	t.Cleanup(func() {
		unix.Close(n.netlink)
		n.devices.Close()
	})
	return n
}

// Load replaces the node's setup. It starts each program once at most.
func (n *Node) Load(s Setup) error {
	old := n.loaded
	n.loaded = s
	nft, legacy := n.IPTables("nft"), n.IPTables("legacy")
	script := s.of("nft")
	if script != nil || old.of("nft") != nil || old.of(nft) != nil {
		script = slices.Concat([]string{"flush ruleset", tracking}, script)
	}
	ipsets := s.of("ipset")
	if strings.Contains(s.String(), "--match-set") { // sets are only emptied, since destroying one is slow
		ipsets = append([]string{"flush"}, ipsets...)
	}
	err := errors.Join(
		n.run(ipsets, "ipset", "-exist", "restore"),
		n.run(script, "nft", "-f", "-"),
		n.run(tables(nil, s.of(nft)), nft+"-restore"),
		n.run(tables(old.of(legacy), s.of(legacy)), legacy+"-restore"),
		n.run(append(undo(old.of("ip")), s.of("ip")...), "ip", n.pick("-4", "-6"), "-force", "-batch", "-"),
		n.run(append(undo(old.of("tc")), s.of("tc")...), "tc", "-force", "-batch", "-"),
		n.Do(func() error { return n.set(s.of("sysctl")) }))
	if err != nil { // a table that was refused still has the old rules
		_ = n.run(tables(old.of(legacy), nil), legacy+"-restore")
	}
	return err
}

func (n *Node) run(lines []string, program string, args ...string) error {
	if len(lines) == 0 {
		return nil
	}
	_, err := n.Try(strings.Join(lines, "\n")+"\n", program, args...)
	return err
}

// tables returns the input for iptables-restore, which also empties the tables of the old commands.
func tables(old, commands []string) (lines []string) {
	rules := map[string][]string{}
	for i, command := range slices.Concat(old, commands) {
		table := "filter"
		if rest, ok := strings.CutPrefix(command, "-t "); ok {
			table, command, _ = strings.Cut(rest, " ")
		}
		switch words := strings.Fields(command); {
		case i >= len(old):
		case words[0] == "-P":
			command = "-P " + words[1] + " ACCEPT"
		default:
			command = "#"
		}
		rules[table] = append(rules[table], command)
	}
	for _, table := range slices.Sorted(maps.Keys(rules)) {
		lines = slices.Concat(lines, []string{"*" + table}, rules[table], []string{"COMMIT"})
	}
	return lines
}

// undo returns the opposites of commands for ip or tc.
func undo(commands []string) (lines []string) {
	opposite := strings.NewReplacer(" add ", " del ", " del ", " add ", " off", " on", "promisc on", "promisc off")
	for _, command := range slices.Backward(commands) {
		if !strings.HasPrefix(command, "filter") { // it goes with its qdisc
			lines = append(lines, opposite.Replace(command))
		}
	}
	return lines
}

// set puts the former settings back, and makes others.
func (n *Node) set(assignments []string) (err error) {
	for _, s := range slices.Backward(n.settings) {
		err = errors.Join(err, os.WriteFile(s[0], []byte(s[1]), 0))
	}
	n.settings = nil
	for _, assignment := range assignments {
		key, value, _ := strings.Cut(assignment, "=")
		path := filepath.Join("/proc/sys", key)
		if !strings.HasPrefix(path, "/proc/sys/net/") {
			return fmt.Errorf("sysctl %s is not confined to a network namespace", key)
		}
		former, readErr := os.ReadFile(path)
		if readErr != nil {
			return readErr
		}
		n.settings = append(n.settings, [2]string{path, string(former)})
		err = errors.Join(err, os.WriteFile(path, []byte(value), 0))
	}
	return err
}

// forgetTunnel empties conntrack if the tunnel has been used. Each call has a port of its own, but those of the
// tunnel's packets are hashes, which can repeat. Doing so after every call would double the cost of a test.
func (n *Node) forgetTunnel() error {
	text := make([]byte, 4096)
	size, err := unix.Pread(int(n.devices.Fd()), text, 0)
	if err != nil {
		return err
	}
	_, counters, _ := strings.Cut(string(text[:size]), lab.Tunnel(n.Family))
	if counters, _, _ = strings.Cut(counters, "\n"); counters == n.tunnelled {
		return nil
	}
	n.tunnelled = counters

	const deleteEntries, length = 2, unix.SizeofNlMsghdr + 4 // IPCTNL_MSG_CT_DELETE, which with no tuple takes all
	message := make([]byte, length)
	binary.NativeEndian.PutUint32(message, length)
	binary.NativeEndian.PutUint16(message[4:], unix.NFNL_SUBSYS_CTNETLINK<<8|deleteEntries)
	binary.NativeEndian.PutUint16(message[6:], unix.NLM_F_REQUEST)
	_, err = unix.Write(n.netlink, message)
	return err
}

// forgetClients empties the lists of the recent match.
func (n *Node) forgetClients() error {
	if !slices.ContainsFunc(n.loaded, func(c string) bool { return strings.Contains(c, "-m recent") }) {
		return nil
	}
	return n.Do(func() error {
		lists, err := filepath.Glob("/proc/thread-self/net/xt_recent/*")
		for _, list := range lists {
			err = errors.Join(err, os.WriteFile(list, []byte("/"), 0))
		}
		return err
	})
}
