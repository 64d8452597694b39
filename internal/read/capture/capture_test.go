package capture

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"sigs.k8s.io/yaml"
	"sigs.k8s.io/yaml/kyaml"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func save(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "dump")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func parseObjects(text []byte) (*objects, error) {
	o := newObjects()
	return o, o.parse(text)
}

func objectsOf(content string) (*objects, error) {
	text, err := decode(strings.NewReader(content), 0)
	if err != nil {
		return nil, err
	}
	return parseObjects(text)
}

func utf16(e unicode.Endianness, bom unicode.BOMPolicy, text string) string {
	return must(unicode.UTF16(e, bom).NewEncoder().String(text))
}

func TestReadText(t *testing.T) {
	const want = "*nat\n\n-A X -m comment --comment \"café\"\nCOMMIT\n"
	crlf := strings.ReplaceAll(want, "\n", "\r\n")
	for name, content := range map[string]string{
		"plain": want, "CRLF": crlf, "BOM": "\ufeff" + crlf,
		"CR":            strings.ReplaceAll(want, "\n", "\r"),
		"two terminals": strings.ReplaceAll(want, "\n", "\r\r\n"),
		"a chat":        strings.ReplaceAll(want, " ", "\u00a0"),
		"joined":        strings.Replace(want, "COMMIT", "\ufeffCOMMIT", 1),
		"UTF-16LE":      utf16(unicode.LittleEndian, unicode.UseBOM, crlf),
		"UTF-16BE":      utf16(unicode.BigEndian, unicode.UseBOM, crlf),
		"colours":       "\x1b]0;root@node\a\x1b[?2004l\r" + strings.Replace(crlf, "-A X", "\x1b[01;31m\x1b[K-A\x1b(B\x1b[m X", 1),
	} {
		if got, err := readText(save(t, content)); string(got) != want || err != nil {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
	const ascii = "*nat\r\nCOMMIT\r\n"
	for _, e := range []unicode.Endianness{unicode.LittleEndian, unicode.BigEndian} {
		if got, err := readText(save(t, utf16(e, unicode.IgnoreBOM, ascii))); string(got) != "*nat\nCOMMIT\n" {
			t.Errorf("UTF-16 with no mark: got %q, %v", got, err)
		}
	}
	long := strings.Repeat(want, 50_000)
	if got, err := readText(save(t, long)); string(got) != long || err != nil {
		t.Errorf("got %d of %d bytes, %v", len(got), len(long), err)
	}
}

func TestStandardInput(t *testing.T) {
	defer func(f *os.File) { os.Stdin = f }(os.Stdin)
	os.Stdin = must(os.Open(save(t, "a\r\nb\x00\x00"+strings.Repeat("c", 9))))
	defer os.Stdin.Close()
	if _, err := Load(t.Context(), Files{Rules: []string{"-"}}); !strings.HasPrefix(fmt.Sprint(err), "standard input: not a text file") {
		t.Errorf("got %v", err)
	}
}

func TestRefusals(t *testing.T) {
	huge := save(t, "text")
	if err := os.Truncate(huge, maxSize+1); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{
		huge:                            ": larger than the limit of 512 MiB",
		huge + "-absent":                ": no such file or directory",
		t.TempDir():                     ": is a directory",
		save(t, "\x1f\x8b\x08\x00abcd"): ": compressed: if it is a snapshot give it with --snapshot, and otherwise unpack it first",
		save(t, strings.Repeat("a\n", 400)+"b\x00\x00"): ":401: binary data in a text file",
	} {
		if _, err := Load(t.Context(), Files{Rules: []string{path}}); fmt.Sprint(err) != path+want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

// kubectl returns kubectl's real YAML for a Node, a Service and a slice, the same as JSON, and each item.
func kubectl() (asYAML, asJSON string, items []json.RawMessage) {
	data := must(os.ReadFile("testdata/objects.yaml"))
	var list struct{ Items []json.RawMessage }
	compact := must(yaml.YAMLToJSON(data))
	must(0, json.Unmarshal(compact, &list))
	return string(data), string(must(json.MarshalIndent(json.RawMessage(compact), "", "    "))) + "\n", list.Items
}

func asKYAML(asJSON string) string {
	var out strings.Builder
	must(0, new(kyaml.Encoder).FromYAML(strings.NewReader(asJSON), &out))
	return out.String()
}

func nested(depth int, inner string) string {
	return strings.Repeat(`{"apiVersion":"v1","kind":"List","items":[`, depth) + inner + strings.Repeat("]}", depth)
}

func TestReadObjects(t *testing.T) {
	asYAML, asJSON, items := kubectl()
	want := must(objectsOf(asYAML))
	services, endpointSlices := want.seenFrom("node-1").Lists()
	if len(want.nodes) != 1 || len(services) != 1 || len(endpointSlices) != 1 ||
		services[0].ClusterIPs[1].String() != "fd00:10:96::b531" || len(endpointSlices[0].Endpoints) != 4 {
		t.Fatalf("got %+v", want)
	}
	joined := func(convert func([]byte) ([]byte, error), between string) (text string) {
		for _, item := range items {
			text += string(must(convert(item))) + between
		}
		return text
	}
	asIs := func(b []byte) ([]byte, error) { return b, nil }
	const (
		above = "sre@bastion:~$ kubectl get nodes,services,endpointslices -A\nWarning: v1 Endpoints is deprecated\n" +
			"E0102 03:04:05.678 1 memcache.go:287] couldn't get resource list: {\"a\": 1}\n"
		below = "[root@node-1 ~]# exit\n"
		other = `{"apiVersion":"serving.knative.dev/v1","kind":"Service","metadata":{"name":"other"}}` + "\n"
	)
	for name, content := range map[string]string{
		"JSON":              asJSON,
		"JSON, in a shell":  above + strings.TrimSpace(asJSON) + below,
		"YAML, in a shell":  above + asYAML + below,
		"PowerShell":        utf16(unicode.LittleEndian, unicode.UseBOM, strings.ReplaceAll("PS C:\\> kubectl get\n"+asYAML, "\n", "\r\n")),
		"YAML documents":    "# saved\n---\n" + joined(yaml.JSONToYAML, "---\n"),
		"YAML commands":     joined(yaml.JSONToYAML, above),
		"YAML appended":     "apiVersion: v1\nitems: []\nkind: List\n" + asYAML,
		"YAML, indented":    regexp.MustCompile(`(?m)^(- |  )`).ReplaceAllString(asYAML, "  $1"),
		"YAML anchors":      strings.Replace(strings.Replace(asYAML, "Version: v1\n  kind: Node", "Version: &v v1\n  kind: Node", 1), "v1\n  kind: Service", "*v\n  kind: Service", 1),
		"KYAML":             above + asKYAML(asJSON) + below,
		"nested lists":      nested(maxNesting-1, asJSON),
		"JSON objects":      joined(asIs, ""),
		"JSON, other kinds": other + joined(asIs, "\n"+above),
		"typed list":        fmt.Sprintf("%s\n%s\n"+`{"kind":"ServiceList","apiVersion":"v1","items":[%s]}`, items[0], items[2], items[1]),
	} {
		if got, err := objectsOf(content); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: %v\ngot %+v", name, err, got)
		}
	}
}

func TestEveryCutIsNoticed(t *testing.T) {
	asYAML, asJSON, _ := kubectl()
	want := must(parseObjects([]byte(asYAML)))
	hasLine := regexp.MustCompile(`^[1-9]\d*: `)
	check := func(text string) {
		// A cut after the last object loses nothing.
		if got, err := parseObjects([]byte(text)); !hasLine.MatchString(fmt.Sprint(err)) && !reflect.DeepEqual(got, want) {
			t.Fatalf("error %v for:\n%s", err, text)
		}
	}
	for _, text := range []string{asYAML, asJSON, strings.TrimPrefix(asKYAML(asJSON), "---\n")} {
		for n := range len(text) {
			if n%7 == 0 || n > len(text)-80 {
				check(text[:n])
			}
			if text[n] == '\n' {
				check(text[:n+1] + "$ \n")
				check(text[n+1:]) // the start scrolled out of the terminal
			}
		}
	}
}

func TestObjectErrors(t *testing.T) {
	_, asJSON, items := kubectl()
	alone, _, _ := strings.Cut(string(must(yaml.JSONToYAML(items[2]))), "ports:")
	for content, want := range map[string]string{
		"":                                     ":1: no Kubernetes objects found",
		"$ kubectl\n{\n\"items\": [\n":         ":3: truncated: the document that starts at line 2 does not end",
		"$ kubectl\n{\n\"items\": [\n$ exit\n": ":4: truncated: the document",
		"$ kubectl\n{\"kind\": \"List\", \"items\": [\n{\n\"a\" \"b\"}]}":                      ":4: truncated or damaged: invalid character",
		nested(1, "\n\n"+`{"apiVersion":"v1","kind":"Node","metadata":{"name":"a"},"spec":1}`): `:3: "Node" "a": json`,
		nested(4000, ""): ":1: lists are nested more than 8 deep",
		`{"kind":"Status","apiVersion":"v1","message":"forbidden"}`:    `:1: this is an error from the API server: "forbidden"`,
		"NAMESPACE   NAME   TYPE\ndefault   service/web   ClusterIP\n": ":1: this is kubectl's table",
		"Name:   web\nLabels:  a=b\n         app: c\n":                 `:1: this is the output of "kubectl describe"`,
		"node/node-a\nservice/web\n":                                   ":1: this has only the objects' names",
		"No resources found in shop namespace.\n":                      ":1: kubectl found nothing",
		"error: You must be logged in to the server\n":                 ":1: this is an error from kubectl",
		"*nat\nCOMMIT\n": ":1: these are rules",
		"$ kubectl\napiVersion: v1\nitems:\n- kind: N\n":                                         ":4: truncated: the document ends before its kind",
		"$ kubectl\nkind: List\nitems:\n- a: \"b\n":                                              ":4: truncated or damaged",
		`{"name": "something else"}`:                                                             ":1: not a Kubernetes object",
		`{"kind":"ServiceList","metadata":{"continue":"x"},"items":[]}`:                          ":1: truncated: this is only one page",
		`{"apiVersion":"v1","kind":"Service","metadata":{"name":"a"},"spec":{"ports":1}}`:        `:1: "Service" "a": json: cannot unmarshal`,
		asJSON + "Error from server (Forbidden): endpointslices.discovery.k8s.io is forbidden\n": "incomplete, because kubectl failed",
		alone: "its last fields are missing",
	} {
		if _, err := objectsOf(content); err == nil || !strings.Contains(":"+err.Error(), want) {
			t.Errorf("%.60q: got %v, want %q", content, err, want)
		}
	}
}

func FuzzObjects(f *testing.F) {
	asYAML, asJSON, _ := kubectl()
	f.Add([]byte(asYAML))
	f.Add([]byte(asKYAML(asJSON)))
	f.Add([]byte(utf16(unicode.BigEndian, unicode.IgnoreBOM, asJSON[:200])))
	f.Fuzz(func(t *testing.T, data []byte) {
		if _, err := objectsOf(string(data)); err != nil && strings.Contains(err.Error(), "\n") {
			t.Errorf("an error of several lines: %q", err)
		}
	})
}
