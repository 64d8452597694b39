package cluster

import (
	"bytes"
	"encoding/json"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"proxyhealth_exporter/internal/lab"
)

func encodedLists(t testing.TB) map[string][]byte {
	list := corev1.ServiceList{Items: []corev1.Service{*lab.Service("a"), *lab.Service("b")}}
	list.ResourceVersion = "7"
	text, err := json.Marshal(list)
	if err != nil {
		t.Fatal(err)
	}
	envelope := runtime.Unknown{TypeMeta: runtime.TypeMeta{APIVersion: "v1", Kind: "ServiceList"}}
	if envelope.Raw, err = list.Marshal(); err != nil {
		t.Fatal(err)
	}
	wire, err := envelope.Marshal()
	if err != nil {
		t.Fatal(err)
	}
	// The envelope ends with two empty fields, which are never read.
	return map[string][]byte{"JSON": text, "protobuf": append([]byte(protobufMagic), wire[:len(wire)-4]...)}
}

func listNames(data []byte) (names, version string, err error) {
	meta, err := readList(bytes.NewReader(data), func(decode decoder) error {
		var s corev1.Service
		err := decode(&s)
		names += s.Name
		return err
	})
	return names, meta.ResourceVersion, err
}

// A list that passed for whole would delete every object after the cut.
func TestCutListIsAnError(t *testing.T) {
	for f, data := range encodedLists(t) {
		if names, version, err := listNames(data); names != "ab" || version != "7" || err != nil {
			t.Fatalf("%s: %q at %q, %v", f, names, version, err)
		}
		for n := range data {
			if _, _, err := listNames(data[:n]); err == nil {
				t.Errorf("%s: %d of %d bytes passed for a list", f, n, len(data))
			}
		}
	}
}

func FuzzList(f *testing.F) {
	for _, data := range encodedLists(f) {
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if _, version, _ := listNames(data); len(version) > 3*len(data) {
			t.Error("it read more than it was given")
		}
	})
}
