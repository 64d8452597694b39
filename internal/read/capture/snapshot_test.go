package capture

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/kernel/ipvs"
	"proxyhealth_exporter/internal/read/kubeproxy"
	"proxyhealth_exporter/internal/show/ruletext"
)

const captures = "../../lab/testdata/kube-proxy-1.36/"

func pack(t testing.TB, files Files) []byte {
	var out bytes.Buffer
	must(0, must(Pack(t.Context(), files))(&out))
	return out.Bytes()
}

func small(t testing.TB) []byte {
	return pack(t, Files{
		Rules:   []string{"../../lab/testdata/pasted/good.iptables", "../../lab/testdata/pasted/terse.nft"},
		Objects: []string{"../../lab/testdata/pasted/objects.json"},
	})
}

func untar(data []byte) map[string]string {
	files, r := map[string]string{}, tar.NewReader(must(gzip.NewReader(bytes.NewReader(data))))
	for header, err := r.Next(); err == nil; header, err = r.Next() {
		files[header.Name] = string(must(io.ReadAll(r)))
	}
	return files
}

// retar packs files in the order of their names, so that the manifest is not first.
func retar(files map[string]string) []byte {
	var out bytes.Buffer
	packed := must(gzip.NewWriterLevel(&out, gzip.BestSpeed))
	w := tar.NewWriter(packed)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		must(0, w.WriteHeader(&tar.Header{Name: "./node/" + name, Size: int64(len(files[name]))}))
		must(io.WriteString(w, files[name]))
	}
	must(0, errors.Join(w.Close(), packed.Close()))
	return out.Bytes()
}

// lines returns the text of every rule.
func lines(t *testing.T, s *snapshot.Snapshot) map[string][]string {
	all, book := map[string][]string{}, ruletext.NewBook(s.Saved.Text)
	for _, table := range s.Tables(inet.IPv4) {
		for name, c := range table.Chains.All() {
			for i := range c.Rules {
				key := fmt.Sprint(table.ID, name)
				all[key] = append(all[key], book.Text(t.Context(), c.Ref(table.ID, i+1)))
			}
		}
	}
	return all
}

func sameValues() cmp.Option {
	return cmp.Options{cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{}, service.NodeName{}), cmpopts.EquateEmpty()}
}

func TestFilesSurviveASnapshot(t *testing.T) {
	files := Files{
		Rules:   []string{captures + "ipv4.iptables", captures + "ipv6.iptables", captures + "nftables.nft"},
		Objects: []string{captures + "objects.json"},
	}
	want, data := must(Load(t.Context(), files)), pack(t, files)
	for _, data := range [][]byte{data, retar(untar(data)), pack(t, Files{Snapshot: save(t, string(data))})} {
		got := must(Load(t.Context(), Files{Snapshot: save(t, string(data))}))
		if diff := cmp.Diff(listed(want), listed(got), sameValues()) + cmp.Diff(want.API.Node, got.API.Node, sameValues()) +
			cmp.Diff(lines(t, want), lines(t, got)); diff != "" || got.NodeName != "node-a" || got.Saved.Given != want.Saved.Given {
			t.Fatalf("got %+v\n%s", got.Saved, diff)
		}
	}
	for id, text := range map[string]string{
		fmt.Sprint(ruleset.TableID{Name: "nat"}, "KUBE-MARK-MASQ"):    "-A KUBE-MARK-MASQ -j MARK --set-xmark 0x4000/0x4000",
		fmt.Sprint(ruleset.TableID{Name: "kube-proxy"}, "nat-output"): "jump services",
	} {
		if got := lines(t, want)[id]; len(got) != 1 || got[0] != text {
			t.Errorf("%s: got %q, want %q", id, got, text)
		}
	}
}

// fill gives every field a value, so that a new one which the format leaves out fails a test.
func fill(v reflect.Value) {
	for _, sample := range []any{
		netip.MustParseAddr("10.0.0.1"), netip.MustParsePrefix("10.0.0.0/8"), time.Unix(7, 0).UTC(), 7 * time.Second, inet.UDP,
		inet.IPv4, inet.PerFamily[netip.Addr]{netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1")},
		map[string]bool{"a": true}, service.NodeNamed("a"),
	} {
		if v.Type() == reflect.TypeOf(sample) {
			v.Set(reflect.ValueOf(sample))
			return
		}
	}
	switch v.Kind() {
	case reflect.Struct:
		for _, field := range v.Fields() {
			fill(field)
		}
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(v.Elem())
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0))
	case reflect.Bool:
		v.SetBool(true)
	case reflect.String:
		v.SetString("a")
	default:
		v.Set(reflect.ValueOf(7).Convert(v.Type()))
	}
}

// listed returns a snapshot's Services, and then its slices.
func listed(s *snapshot.Snapshot) (all []any) {
	services, endpointSlices := s.API.Lists()
	for _, o := range services {
		all = append(all, o)
	}
	for _, o := range endpointSlices {
		all = append(all, o)
	}
	return all
}

func TestAnOldPlaceholderIsNoNodesName(t *testing.T) {
	s := must(Load(t.Context(), Files{Snapshot: "../../lab/testdata/snapshots/v2-kube-router.tar.gz"}))
	_, all := s.API.Lists()
	remote := 0
	for _, slice := range all {
		for _, e := range slice.Endpoints {
			if e.HasNode && !e.Local {
				remote++
			}
			if !e.Local && e.Node.String() != "" {
				t.Errorf("%v is on %q", e.Addr, e.Node)
			}
		}
	}
	if remote == 0 || s.Details.Traffic[inet.IPv4].Counted {
		t.Errorf("%d endpoints are on other nodes, and the traffic is %+v", remote, s.Details.Traffic)
	}
}

func TestEveryFieldIsSaved(t *testing.T) {
	var all struct {
		Service *service.Service
		Slice   *service.Slice
		Node    *service.Node
		Proxy   service.Proxy
		Signals *kubeproxy.Signals
	}
	fill(reflect.ValueOf(&all).Elem())
	all.Slice.Ports[0].NodePort = 0 // only a Service has one
	gone := *all.Service
	gone.Name.Name = "gone"
	var log service.Log
	for _, change := range []service.Change{
		{Node: all.Node}, {Service: &gone}, {Service: all.Service}, {Slice: all.Slice}, {Service: &gone, Deleted: true},
	} {
		log.Apply(change)
	}
	status := outcome{}.status(time.Now())
	e := Evidence{Snapshot: &snapshot.Snapshot{
		NodeName:  "a",
		API:       snapshot.API{Given: true, Synced: true, Status: status, Cluster: log.Cluster()},
		KubeProxy: kubeproxy.Reading{Status: status, Proxy: all.Proxy, Families: inet.PerFamily[*kubeproxy.Signals]{nil, all.Signals}},
	}}
	var data bytes.Buffer
	must(0, e.Write(&data))
	s := must(readSnapshot(&data))
	services, endpointSlices := s.API.Lists()
	if len(services) != 1 || len(endpointSlices) != 1 {
		t.Fatalf("got %+v", listed(s))
	}
	got := all
	got.Service, got.Slice, got.Node = services[0], endpointSlices[0], s.API.Node
	got.Proxy, got.Signals = s.KubeProxy.Proxy, s.KubeProxy.Families[inet.IPv6]
	if diff := cmp.Diff(all, got, sameValues()); diff != "" {
		t.Errorf("a snapshot loses (-):\n%s", diff)
	}
}

func TestVersion2OpensWhole(t *testing.T) {
	s := must(Load(t.Context(), Files{Snapshot: "../../lab/testdata/snapshots/v2-kube-router.tar.gz"}))
	state := s.Host.IPv4.Routing
	if link := state.LinkNamed("flannel.1"); state.SettingsUnknown || link.Tunnel == nil || link.Tunnel.Port != 8472 {
		t.Errorf("the tunnel is %+v", link)
	}
	if set := s.Saved.IPSet("admitted4"); set == nil || len(set.Members) != 1 {
		t.Errorf("the ipset is %+v", set)
	}
	hasChain := func(table *ruleset.Table) bool { return table.ID.Name == "early" && table.Chains.Get("arrival") != nil }
	if !slices.ContainsFunc(s.Tables(inet.IPv4), hasChain) {
		t.Error("the netdev chain is lost")
	}
	for _, family := range verdict.NewJudge(verdict.Settings{}).Next(s, nil).Families {
		if family.State() != verdict.Healthy || len(family.Blocks) > 0 {
			t.Errorf("the verdict is %+v", family)
		}
	}
}

// A reader passes over a field that it doesn't know, so one that was renamed would be lost in silence.
func TestNoStoredFieldIsForgotten(t *testing.T) {
	paths := must(filepath.Glob("../../lab/testdata/snapshots/*.tar.gz"))
	if len(paths) < 4 {
		t.Fatalf("found only %v", paths)
	}
	for _, path := range paths {
		files := untar(must(os.ReadFile(path)))
		for name, into := range map[string]any{
			manifestFile: &manifest{}, kubeProxyFile: &savedProxy{}, hostFile: &spannedHost{},
			healthFile: &kubeproxy.HealthAnswers{}, ipvsName(inet.IPv4): &ipvs.State{}, ipvsName(inet.IPv6): &ipvs.State{},
		} {
			if strings.HasPrefix(name, "ipvs") && !strings.Contains(path, "ipvs") {
				continue
			}
			d := json.NewDecoder(strings.NewReader(files[name]))
			d.DisallowUnknownFields()
			if err := d.Decode(into); err != nil {
				t.Errorf("%s: %s: %v", path, name, err)
			}
		}
	}
}

func TestASnapshotKeepsNoUnusedField(t *testing.T) {
	objects := replace(testdata("pasted/objects.json"), `"metadata": \{`, `$0"annotations": {"token": "hunter2"}, `)
	objects = replace(objects, `"labels": \{`, `$0"team": "hunter2", `)
	files := untar(pack(t, Files{Rules: []string{"../../lab/testdata/pasted/good.iptables"}, Objects: []string{save(t, objects)}}))
	if text := fmt.Sprint(files); strings.Contains(text, "hunter2") || !strings.Contains(files[objectsFile], "10.96.132.51") {
		t.Errorf("got %s", text)
	}
}

func TestASnapshotOpensAsItArrives(t *testing.T) {
	data := small(t)
	want := lines(t, must(readSnapshot(bytes.NewReader(data))))
	gunzipped := string(must(io.ReadAll(must(gzip.NewReader(bytes.NewReader(data))))))
	for name, content := range map[string]string{
		"gunzipped": gunzipped, "gunzipped, with a newline": gunzipped + "\n", "a newline": string(data) + "\n",
		"kubectl's last words": string(data) + "pod \"node-debugger\" deleted\r\n",
	} {
		s, err := Load(t.Context(), Files{Snapshot: save(t, content)})
		if err != nil || !reflect.DeepEqual(lines(t, s), want) {
			t.Errorf("%s: %v", name, err)
		}
	}
	if _, err := readSnapshot(strings.NewReader(gunzipped[:len(gunzipped)/2])); !strings.Contains(fmt.Sprint(err), "truncated") {
		t.Errorf("half of a gunzipped snapshot gives %v", err)
	}
	if _, err := load(t, gunzipped); !strings.Contains(fmt.Sprint(err), "give it with --snapshot") {
		t.Errorf("a gunzipped snapshot, as rules, gives %v", err)
	}
}

func TestBadSnapshotsAreRefused(t *testing.T) {
	data := small(t)
	edited := func(name, pattern, with string) []byte {
		files := untar(data)
		if files[name] = replace(files[name], pattern, with); files[name] == "" {
			delete(files, name)
		}
		return retar(files)
	}
	newer := untar(data)
	newer[manifestFile], newer["iptables-nft-nat.rules"] = `{"time": 5, "format_version": 3}`, "a new form"
	var huge bytes.Buffer
	packed := gzip.NewWriter(&huge)
	must(0, errors.Join(tar.NewWriter(packed).WriteHeader(&tar.Header{Name: "x", Size: maxSize + 1}), packed.Close()))
	flipped := slices.Clone(data)
	flipped[len(flipped)-6] ^= 1

	for name, c := range map[string]struct {
		data []byte
		want string
	}{
		"newer":         {retar(newer), "format version 3, and this program reads up to version 2"},
		"a huge file":   {huge.Bytes(), "unpacks to more than the limit of 512 MiB"},
		"a flipped bit": {flipped, "damaged"},
		"a lost file":   {edited(objectsFile, `(?s).+`, ""), `truncated: it lacks "objects.json"`},
		"no manifest":   {edited(manifestFile, `(?s).+`, ""), "not a snapshot"},
		"byte order":    {edited(manifestFile, `little|big`, "middle"), "byte order"},
		"a bad message": {edited(nftablesFile, `"netlink":"....`, `"netlink":"////`), "nftables.jsonl is damaged"},
		"a bad listing": {edited("iptables-nft-nat.rules", `-A OUTPUT`, "-Z\x1b"), "iptables-nft-nat.rules is damaged"},
		"text":          {[]byte(testdata("pasted/good.iptables")), "not a snapshot"},
		"empty":         {nil, "not a snapshot"},
	} {
		path := save(t, string(c.data))
		_, err := Load(t.Context(), Files{Snapshot: path})
		if got := fmt.Sprint(err); !strings.HasPrefix(got, path+": ") || !strings.Contains(got, c.want) || strings.ContainsAny(got, "\n\x1b") {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
	}
	for n := len(data) - 1; n > 0; n -= 1 + (len(data)-n)/16 {
		if _, err := readSnapshot(bytes.NewReader(data[:n])); !strings.HasPrefix(fmt.Sprint(err), "the snapshot is truncated") {
			t.Fatalf("cut to %d of %d bytes: got %v", n, len(data), err)
		}
	}
}

func TestAFailedWriteChangesNothing(t *testing.T) {
	path := save(t, "an earlier snapshot")
	half := func(w io.Writer) error {
		must(io.WriteString(w, "half"))
		return errors.New("no space left")
	}
	for _, target := range []string{path, path + "-new"} {
		if err := WriteFile(target, half); fmt.Sprint(err) != target+": no space left" {
			t.Errorf("got %v", err)
		}
	}
	if files := must(os.ReadDir(filepath.Dir(path))); len(files) != 1 || string(must(os.ReadFile(path))) != "an earlier snapshot" {
		t.Errorf("the directory has %v", files)
	}
}

// FuzzSnapshot changes one file of a snapshot, since random bytes never pass gzip's checksum. Without a name it is the whole.
func FuzzSnapshot(f *testing.F) {
	data := small(f)
	files := untar(data)
	f.Add("", data)
	onNode := untar(must(os.ReadFile("../../lab/testdata/snapshots/v1-ipvs.tar.gz")))
	for _, name := range []string{hostFile, healthFile, kubeProxyFile, ipvsName(inet.IPv4)} {
		files[name] = onNode[name]
	}
	for name, content := range files {
		f.Add(name, []byte(content))
	}
	// Nor do they leave base64 whole, so a number for a name stands for the message on that line.
	messages, sizes := strings.SplitAfter(files[nftablesFile], "\n"), map[int]bool{}
	for i, line := range messages[:len(messages)-1] {
		var m struct{ Netlink []byte }
		if must(0, json.Unmarshal([]byte(line), &m)); !sizes[len(m.Netlink)/32] {
			sizes[len(m.Netlink)/32] = true
			f.Add(strconv.Itoa(i), m.Netlink)
		}
	}
	f.Fuzz(func(t *testing.T, name string, content []byte) {
		if i, err := strconv.Atoi(name); err == nil && i >= 0 && i < len(messages)-1 {
			changed := slices.Clone(messages)
			head, _, _ := strings.Cut(changed[i], `"netlink":`)
			changed[i] = head + `"netlink":` + string(must(json.Marshal(content))) + "}\n"
			name, content = nftablesFile, []byte(strings.Join(changed, ""))
		}
		if _, ok := files[name]; ok {
			changed := maps.Clone(files)
			changed[name] = string(content)
			content = retar(changed)
		}
		s, err := readSnapshot(bytes.NewReader(content))
		if err == nil {
			lines(t, s)
			verdict.NewJudge(verdict.Settings{}).Next(s, nil)
		} else if strings.Contains(err.Error(), "\n") {
			t.Errorf("an error of several lines: %q", err)
		}
	})
}
