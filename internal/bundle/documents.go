package bundle

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"strconv"
	"strings"

	"sigs.k8s.io/yaml"
)

// Each is matched against one line.
var (
	jsonStart = regexp.MustCompile(`^\s*\{\s*("|$)`)
	yamlStart = regexp.MustCompile(`^(apiVersion|kind|items|metadata|addressType):(\s|$)`)
	// A key in lower case tells YAML from "Warning: ..." and from prompts.
	yamlKey  = regexp.MustCompile(`^([a-z]\w*):(\s|$)`)
	fragment = regexp.MustCompile(`^\s*("[^"]*"\s*:|[\]}],?\s*$|,\s*$)|^(\s*- |\s+)[a-z]\w*:(\s|$)`)
	// kubectl prints what it could get, and one of these for what it could not.
	refused = regexp.MustCompile(`^Error from server.*\b(services|endpointslices)\b`)

	yamlErrorLine = regexp.MustCompile(`line (\d+): (.*)`)
)

// document is one top-level value, as JSON, and its place in the text.
type document struct {
	json       []byte
	start, end int
}

// eachDocument finds the documents among whatever else the terminal showed.
func eachDocument(text []byte, fn func(document) error) error {
	found := false
	for at := 0; at < len(text); {
		line := lineAt(text, at)
		var (
			d   document
			err error
		)
		switch head := line[:min(len(line), 512)]; {
		case jsonStart.Match(head):
			d, err = jsonDocument(text, at)
		case yamlStart.Match(head):
			d, err = yamlDocument(text, at)
		case fragment.Match(head):
			return errorAt(text, at, "truncated: this line belongs to a document whose beginning is missing")
		case refused.Match(head):
			return errorAt(text, at, "incomplete, because kubectl failed: %.200q", line)
		default:
			at += len(line) + 1
			continue
		}
		if err == nil {
			err = fn(d)
		}
		if err != nil {
			return err
		}
		found, at = true, d.end
	}
	if !found {
		return errorAt(text, 0, "no Kubernetes objects found; save them with kubectl get nodes,services,endpointslices -A -o json")
	}
	return nil
}

func lineAt(text []byte, at int) []byte {
	line, _, _ := bytes.Cut(text[at:], []byte{'\n'})
	return line
}

func jsonDocument(text []byte, start int) (document, error) {
	d := json.NewDecoder(bytes.NewReader(text[start:]))
	var raw json.RawMessage
	err := d.Decode(&raw)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return document{}, errorAt(text, start+int(syntax.Offset)-1, "truncated or damaged JSON: %v", err)
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return document{}, errorAt(text, len(text), "truncated: the JSON that starts at line %d does not end", lineOf(text, start))
	}
	return document{json: raw, start: start, end: start + int(d.InputOffset())}, err
}

func yamlDocument(text []byte, start int) (document, error) {
	d := document{start: start, end: yamlEnd(text, start)}
	var err error
	if d.json, err = yaml.YAMLToJSON(text[d.start:d.end]); err == nil {
		return d, nil
	}
	fault := &lineError{lineOf(text, start), strings.Join(strings.Fields(err.Error()), " ")}
	if m := yamlErrorLine.FindStringSubmatch(fault.text); m != nil {
		n, _ := strconv.Atoi(m[1])
		fault.line, fault.text = min(fault.line+n-1, lineOf(text, d.end-1)), m[2]
	}
	fault.text = "truncated or damaged YAML: " + fault.text
	return d, fault
}

// yamlEnd returns the offset of the first line that can't be part of the
// document: a separator, a prompt, or a top-level key that it already has,
// as when two commands were appended to one file.
func yamlEnd(text []byte, at int) int {
	keys := map[string]bool{"error": true} // kubectl's own
	for line := range bytes.Lines(text[at:]) {
		nested := strings.IndexByte(" \t\n#", line[0]) >= 0 || line[0] == '-' && len(line) > 1 && (line[1] == ' ' || line[1] == '\n')
		if !nested {
			m := yamlKey.FindSubmatch(line)
			if m == nil || keys[string(m[1])] {
				break
			}
			keys[string(m[1])] = true
		}
		at += len(line)
	}
	return at
}
