from course_utils.plots.charts import DIAGRAM_FOLDER
from studies.diagrams import DIAGRAMS, draw

for name in DIAGRAMS:
    draw(name, DIAGRAM_FOLDER)
