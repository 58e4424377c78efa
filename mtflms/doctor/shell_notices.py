"""Recognises what a shell prints when a signal ends its command: the C library's name for it, in any language."""

from __future__ import annotations

import re

# Most names for SIGTERM also mean "finished", which a program may print. They are left as unknown last lines.
_NAMES = {
    "killed": "Killed|已杀死|已殺死|強制結束|強制終了|죽었음|Getötet|Processus arrêté|Terminado (killed)|Morto|Ucciso|"
    "Убито|Вбито|Забіты|Убијен|Безусловно прекъснат|Unicestwiony|Zabit|Zabitý|Pobit|Ubijen|Geëlimineerd|Dödad|Dræbt|"
    "Drept|Tapettu|Kilőve|Σκοτώθηκε|Süreç durduruldu|Matat|Matado|Buĉita|Terbunuh|Nutraukta (killed)|Bị buộc kết thúc",
    "aborted": "Aborted|Abort trap|已放弃|已中止|中止|중지됨|Abgebrochen|Abandon|Abortado|Avortat|Annullato|"
    "Аварийный останов|Перервано|Przerwane|Afgebroken|Avbruten|Avbrutt|Afbrudt|Keskeytetty|Neúspěšně ukončen|"
    "Félbeszakítva|İptal edildi|Dibatalkan|Bị hủy bỏ|"
    "Segmentation fault|段错误|程式記憶體區段錯誤|세그멘테이션 오류|Speicherzugriffsfehler|Erreur de segmentation|"
    "Violación de segmento|Falha de segmentação|Falta de segmentação|Errore di segmentazione|Ошибка сегментирования|"
    "Помилка адресування|Naruszenie ochrony pamięci|Segmentatiefout|Segmenteringsfel|Lỗi phân đoạn|"
    "Bus error|总线错误|バスエラー|버스 오류|Bus-Zugriffsfehler|Erreur du bus|Ошибка шины|"
    "Illegal instruction|非法指令|Ungültiger Maschinenbefehl|Instruction non permise|Недопустимая инструкция|"
    "Floating point exception|浮点数例外|Trace/breakpoint trap",
    "terminated": "Terminated|Hangup|已终止|終止|CPU time limit exceeded",
}
_RULE_OF = {name.lower(): rule for rule, names in _NAMES.items() for name in names.split("|")}
_NOTICE = re.compile(
    # It has a line to itself, follows a process id or a job's number, or lands where a progress bar left the cursor.
    r"(?:^|(?<=[\d\]+%)])|(?<=/step)|(?<=\ds)|^zsh:)[\s`]*"
    f"({'|'.join(map(re.escape, sorted(_RULE_OF, key=len, reverse=True)))})"
    r"(?:: \d+)?(?: ?[(\uff08][^()]{1,40}[)\uff09]){0,2}(?:[\s`]*$|\s\s|\s\S*python)",
    re.IGNORECASE,
)


def rule_for(line: str) -> str | None:
    """Returns the name of the rule for the signal that this line reports, if it reports one."""
    notice = _NOTICE.search(line)
    return _RULE_OF.get(notice[1].lower(), "aborted") if notice else None
